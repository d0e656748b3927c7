"""XML files as annotation tools save them. Entities are refused, so a file cannot expand or read others."""

from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from pipeline.core.errors import InputError
from pipeline.data.text import read_text

MAX_XML_BYTES = 64 * 2**20
MAX_XML_TAGS = 500_000  # Each costs a hundred times its three bytes in memory.


def read_xml(path: Path, max_bytes: int = MAX_XML_BYTES) -> Element:
    """The root element. The text is UTF-8, UTF-16 or UTF-32, whatever encoding it declares."""
    text = read_text(path, max_bytes)
    if not text.strip():
        raise InputError(f"{path} is empty; it should hold XML.")
    if text.count("<") > MAX_XML_TAGS:
        raise InputError(f"{path} has more than {MAX_XML_TAGS:,} tags, the limit. Split it up.")
    # The parser refuses a declaration that is not at the very start.
    body = text.lstrip()
    try:
        return ElementTree.fromstring(body)
    except DefusedXmlException:
        raise InputError(f"{path} declares XML entities, which are not read. Remove its DOCTYPE.") from None
    except ParseError as error:
        line = error.position[0] + text.count("\n", 0, len(text) - len(body))
        raise InputError(f"{path}, line {line}: not valid XML ({str(error).partition(':')[0]}).") from None
