// Sorts and filters the leaderboard, and unpacks the view that the address names: #CONTEST or #CONTEST/CANDIDATE.
// All HTML comes escaped from the templates. None is put together here.

const ROWS_AT_A_TIME = 100;

const one = (selector, within = document) => within.querySelector(selector);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];

// The reader's choices outlast a reload. A browser may refuse storage to a local file, and then they don't.

function recall(name) {
  try {
    return JSON.parse(sessionStorage.getItem(`${location.pathname}:${name}`));
  } catch {
    return null;
  }
}

function remember(name, value) {
  try {
    sessionStorage.setItem(`${location.pathname}:${name}`, JSON.stringify(value));
  } catch {}
  return value;
}

// The theme

function setUpTheme() {
  const button = one("#theme");
  const system = matchMedia("(prefers-color-scheme: dark)");
  let chosen = recall("dark");
  const isDark = () => chosen ?? system.matches;
  const apply = () => {
    document.documentElement.dataset.theme = isDark() ? "dark" : "light";
    button.setAttribute("aria-pressed", isDark());
  };
  button.addEventListener("click", () => {
    chosen = remember("dark", !isDark());
    apply();
  });
  system.addEventListener("change", apply);
  apply();
}

// The leaderboard

function setUpLeaderboard(table, form) {
  // Each contest's rows come fastest first, so the first of an author or a backend is its best.
  // Words and outcomes only narrow those rows: they never bring up a runner-up in place of the best.
  const rows = all("tbody tr", table);
  const words = new Map(rows.map((row) => [row, `${row.cells[0].textContent} ${row.cells[1].textContent}`.toLowerCase()]));
  let compare = () => 0;
  let limit = ROWS_AT_A_TIME;

  function matching() {
    const { words: typed, runners_up, outcome, ...choices } = Object.fromEntries(new FormData(form));
    const wanted = typed.toLowerCase().split(/\s+/);
    const seen = new Set();
    return rows
      .filter((row) => Object.entries(choices).every(([name, value]) => !value || row.dataset[name] === value))
      .filter((row) => runners_up || (!seen.has(row.dataset.contest) && seen.add(row.dataset.contest)))
      .filter((row) => wanted.every((word) => words.get(row).includes(word)))
      .filter((row) => !outcome || row.dataset.outcome === outcome);
  }

  function update() {
    const found = matching().sort(compare);
    const shown = found.slice(0, limit);
    for (const row of shown) row.hidden = false;
    table.tBodies[0].replaceChildren(...shown);
    one("#tally").textContent = found.length ? `Showing ${shown.length} of ${found.length}` : "Nothing matches these filters.";
    one("#more").hidden = shown.length === found.length;
  }

  function sortBy(heading, direction) {
    const flipped = { ascending: "descending", descending: "ascending" }[heading.getAttribute("aria-sort")];
    direction ??= flipped ?? heading.dataset.first;
    remember("sort", [heading.cellIndex, direction]);
    for (const other of all("[aria-sort]", table)) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", direction);
    const order = heading.matches(".number") ? (a, b) => a - b : new Intl.Collator("en", { numeric: true }).compare;
    compare = (...pair) => {
      const [a, b] = pair.map((row) => row.cells[heading.cellIndex]?.dataset.value);
      return a && b ? order(a, b) * (direction === "ascending" ? 1 : -1) : !a - !b; // rows without a value go last
    };
    update();
  }

  for (const select of all("[data-from-rows]", form)) {
    const values = [...new Set(rows.map((row) => row.dataset[select.name]))].filter(Boolean).sort();
    for (const value of values) select.add(new Option(value, value));
    select.hidden = values.length < 2;
  }
  for (const heading of all("th[data-first]", table)) heading.addEventListener("click", () => sortBy(heading));
  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("input", () => {
    remember("filters", Object.fromEntries(new FormData(form)));
    limit = ROWS_AT_A_TIME;
    update();
  });
  one("#more").addEventListener("click", () => {
    const firstNew = limit;
    limit *= 4;
    update();
    one("a", table.tBodies[0].rows[firstNew]).focus();
  });
  for (const [name, value] of Object.entries(recall("filters") ?? {})) {
    const field = form.elements[name];
    if (field?.type === "checkbox") field.checked = true;
    // The report may have been written anew, without the author or the device that was chosen.
    else if (field && !field.hidden && (!field.options || [...field.options].some((option) => option.value === value))) field.value = value;
  }
  const [column, direction] = recall("sort") ?? [0];
  sortBy(all("thead th", table)[column], direction);
}

// A contest

const packedView = (name) => document.getElementById(`view:${name}`);

function unpack(name) {
  const bytes = Uint8Array.from(atob(packedView(name).textContent), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

// A list of tabs or attempts is one stop for the Tab key, and the arrow keys move within it.
function markCurrent(items, current, attribute) {
  for (const item of items) {
    item.tabIndex = item === current ? 0 : -1;
    item.setAttribute(attribute, item === current);
  }
}

function moveWithArrows(event, items, back, forward) {
  const at = items.indexOf(event.target);
  const next = items[{ [back]: at - 1, [forward]: at + 1, Home: 0, End: items.length - 1 }[event.key]];
  if (at < 0 || !next || event.altKey || event.metaKey) return null;
  event.preventDefault();
  next.focus();
  return next;
}

let preferredTab = recall("tab") ?? "evidence"; // kept from one attempt to the next

function showTab(name) {
  const tabs = all("[role=tab]");
  const current = one(`#tab-${name}`) ?? tabs[0];
  markCurrent(tabs, current, "aria-selected");
  for (const pane of all("[role=tabpanel]")) pane.hidden = current.id !== `tab-${pane.id}`;
}

async function copySource(button) {
  const listing = one(".source", button.closest(".pane"));
  try {
    await navigator.clipboard.writeText(decodeURIComponent(button.dataset.exact) || listing.textContent);
    button.textContent = "Copied";
  } catch {
    getSelection().selectAllChildren(listing); // a page that is served over plain HTTP has no clipboard
    button.textContent = "Selected: press Ctrl+C";
  }
}

function setUpContest(view) {
  view.addEventListener("click", (event) => {
    const tab = event.target.closest("[role=tab]");
    if (tab) showTab((preferredTab = remember("tab", tab.getAttribute("aria-controls"))));
    if (event.target.matches(".copy")) copySource(event.target);
  });
  view.addEventListener("keydown", (event) => {
    moveWithArrows(event, all("[role=tab]"), "ArrowLeft", "ArrowRight")?.click();
    const link = moveWithArrows(event, all("nav a"), "ArrowUp", "ArrowDown");
    if (link) {
      history.replaceState(null, "", link.hash);
      route({ reveal: false });
    }
  });
}

// Unlike scrollIntoView, this leaves the page where it is.
function scrollWithinList(item) {
  const list = item.parentElement;
  const top = item.offsetTop - list.scrollTop;
  if (top < 0 || top + item.offsetHeight > list.clientHeight) list.scrollTop += top - list.clientHeight / 2;
}

async function showCandidate(name, reveal) {
  const address = location.hash;
  const html = await unpack(name);
  if (address !== location.hash) return; // the reader has moved on
  const panel = one("#candidate");
  const links = all("nav a");
  const link = links.find((link) => link.getAttribute("href") === `#${name}`);
  const hadFocus = panel.contains(document.activeElement);
  panel.innerHTML = html;
  showTab(preferredTab);
  markCurrent(links, link, "aria-current");
  scrollWithinList(link.parentElement);
  if (hadFocus) link.focus({ preventScroll: true });
  const { top } = panel.getBoundingClientRect();
  if (reveal && (top < 0 || top > innerHeight * 0.7)) panel.scrollIntoView();
}

// The address

let openContest = null;
let leftLeaderboardAt = { top: 0, link: null };

function addressed() {
  try {
    return decodeURIComponent(location.hash.slice(1));
  } catch {
    return "";
  }
}

async function route({ reveal = true } = {}) {
  const name = addressed();
  const contest = packedView(name.split("/")[0]) && name.split("/")[0];
  const [leaderboard, view] = [one("#leaderboard"), one("#contest")];
  const arriving = contest !== openContest;
  const lost = Boolean(location.hash.slice(1)) && !packedView(name);
  one("#lost").hidden = !lost;
  if (arriving) {
    const html = contest ? await unpack(contest) : "";
    if (name !== addressed()) return;
    if (!openContest) leftLeaderboardAt = { top: scrollY, link: document.activeElement };
    openContest = contest;
    view.innerHTML = html;
    [leaderboard.hidden, view.hidden] = [Boolean(contest), !contest];
    const heading = one("h1", contest ? view : leaderboard);
    document.title = `${heading.textContent} · fusewright`;
    (contest ? heading : leftLeaderboardAt.link).focus({ preventScroll: true });
    scrollTo(0, contest ? 0 : leftLeaderboardAt.top);
  }
  if (lost) scrollTo(0, 0);
  // A network's page has no list of candidates.
  if (contest && one("nav", view)) {
    const chosen = name !== contest && packedView(name);
    await showCandidate(chosen ? name : one("nav", view).dataset.first, reveal && !lost && (chosen || !arriving));
  }
}

history.scrollRestoration = "manual";
setUpTheme();
if (one("#ranking")) setUpLeaderboard(one("#ranking"), one("#filters"));
setUpContest(one("#contest"));
addEventListener("hashchange", () => route());
route();
