"""A network's stored result, as the report shows it."""

from playwright.sync_api import expect
from report_pages import HOSTILE, PHONE, SHOWN, bundled_solution, visit

from agent.report.contents import ReportContents
from agent.store.networks import NetworkRecord, RegionRecord


def network():
    contest = bundled_solution().record.contest
    regions = [
        RegionRecord(problem=contest.problem, contest=contest, places=["stem"], share=0.6, time_ms=1, swapped=True),
        RegionRecord(places=[HOSTILE], share=0.4, reason="it draws random numbers"),
    ]
    times = {"eager": 8, "fused": 5, "compile": 4, "fused_compile": 2}
    return NetworkRecord(name="Net", key="1", device="a GPU", inputs=["float32[2]"], times_ms=times, regions=regions)


def test_a_network_has_a_page_that_leads_to_its_kernels(tmp_path, page):
    network().save(tmp_path)
    page.set_viewport_size(PHONE)
    visit(page, tmp_path)
    expect(page.get_by_role("region", name="Networks")).to_contain_text("1 of 1 1.60\u00d7 2.00\u00d7")
    page.get_by_role("link", name="Net", exact=True).click()
    expect(page.get_by_role("region", name="What remains")).to_contain_text(SHOWN)
    expect(page.locator("#contest .notice")).to_contain_text("Run it again")
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    page.get_by_role("region", name="Regions with a kernel").get_by_role("link").click()
    page.wait_for_selector("#candidate h2")


def test_a_damaged_result_is_named_and_the_others_are_kept(tmp_path):
    network().save(tmp_path)
    (tmp_path / "networks" / "cut.json").write_text('{"name": ')
    contents = ReportContents(tmp_path)
    assert ([record.name for record in contents.networks], "cut.json is damaged" in contents.warnings[0]) == (["Net"], True)  # fmt: skip
