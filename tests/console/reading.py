"""Reading the pages that `signed_in` fetches."""

import html
import re

HOME = "/console/t/local/"


def words(response, element_id=None):
    """The text of a page's content, or of the section with this ID."""
    markup = response.text.partition("<main")[2].partition("</main>")[0]
    if element_id:
        markup = markup.partition(f' id="{element_id}"')[2].partition("</section>")[0]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup.partition(">")[2])).split())


def link(response, label):
    """The address of the first link whose text has this in it."""
    content = response.text.partition("<main")[2]
    for address, inner in re.findall(r'<a [^>]*href="([^"]*)"[^>]*>(.*?)</a>', content, re.S):
        if label in html.unescape(re.sub(r"<[^>]*>", "", inner)):
            return html.unescape(address)
    raise AssertionError(f"No link says {label!r}.")
