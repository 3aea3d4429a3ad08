"""Building the page as a tree, so that no string can become markup."""

from __future__ import annotations

from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from torchmemlint.reports.escaping import printable

__all__ = ["Element", "prose", "serialized", "tag"]


def tag(name: str, /, *children: Element | str | None, **attributes: object) -> Element:
    """In the name of an attribute, `_` stands for `-`, and is dropped at the end."""
    named = {key.rstrip("_").replace("_", "-"): value for key, value in attributes.items()}
    element = Element(
        name, {key: f"{v:.1f}" if isinstance(v, float) else str(v) for key, v in named.items() if v != ""}
    )
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child is not None and len(element):
            element[-1].tail = (element[-1].tail or "") + printable(child)
        elif child is not None:
            element.text = (element.text or "") + printable(child)
    return element


def prose(text: str) -> list[Element | str]:
    """Sets what is between backticks as code."""
    pieces = text.split("`")
    if len(pieces) % 2 == 0:
        return [text]
    return [tag("code", piece) if index % 2 else piece for index, piece in enumerate(pieces)]


def serialized(page: Element) -> str:
    return f"<!DOCTYPE html>\n{ElementTree.tostring(page, encoding='unicode', method='html')}\n"
