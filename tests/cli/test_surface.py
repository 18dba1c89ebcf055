from support.settings_page import SETTINGS_PAGE_PATH, render_settings_page
from support.surface import LISTING_PATH, build_listing

HINT = "if this is intended, run `scripts/refresh surface` and record it in CHANGELOG.md"


def test_public_api_matches_listing():
    assert build_listing().splitlines() == LISTING_PATH.read_text().splitlines(), HINT


def test_settings_page_is_up_to_date():
    assert render_settings_page() == SETTINGS_PAGE_PATH.read_text(), HINT
