"""The leaderboard and its evidence, as one offline HTML page. docs/report.md describes it."""
