"""Word's equations as LaTeX, which is how models know formulas."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from lxml import etree

# By an element's name, how its parts are written. A name after % stands for the part of that name.
_FORMS = {
    "f": r"\frac{%(num)s}{%(den)s}",
    "sSup": "{%(e)s}^{%(sup)s}",
    "sSub": "{%(e)s}_{%(sub)s}",
    "sSubSup": "{%(e)s}_{%(sub)s}^{%(sup)s}",
    "sPre": "{}_{%(sub)s}^{%(sup)s}{%(e)s}",
    "rad": r"\sqrt[%(deg)s]{%(e)s}",
    "func": "%(fName)s %(e)s",
    "limLow": "%(e)s_{%(lim)s}",
    "limUpp": "%(e)s^{%(lim)s}",
    "bar": r"\overline{%(e)s}",
}


def to_latex(element: Any) -> str:
    name = etree.QName(element).localname
    if name == "t":
        return element.text or ""
    if name == "del" or name.endswith("Pr"):
        return ""
    parts = [(etree.QName(child).localname, to_latex(child)) for child in element]
    named, items = defaultdict(str, parts), [text for tag, text in parts if tag in ("e", "mr")]
    if name == "f" and _setting(element, "type", "") == "noBar":
        return r"{%(num)s \atop %(den)s}" % named  # noqa: UP031
    if name in _FORMS:
        return (_FORMS[name] % named).replace(r"\sqrt[]", r"\sqrt")
    if name == "nary":
        limits = "".join(f"{mark}{{{named[part]}}}" for mark, part in (("_", "sub"), ("^", "sup")) if named[part])
        return f"{_setting(element, 'chr', '∫')}{limits} {named['e']}"
    if name == "d":
        inside = _setting(element, "sepChr", "|").join(items)
        opener, closer = _setting(element, "begChr", "("), _setting(element, "endChr", ")")
        return opener.replace("{", r"\{") + inside + closer.replace("}", r"\}")
    if name == "acc":
        return named["e"] + _setting(element, "chr", "\u0302")
    if name in ("m", "eqArr"):
        return r"\begin{matrix}" + r" \\ ".join(items) + r"\end{matrix}"
    return " & ".join(items) if name == "mr" else "".join(text for _, text in parts)


def _setting(element: Any, name: str, default: str) -> str:
    tag = etree.QName(element)
    found = element.find(f"{{*}}{tag.localname}Pr/{{*}}{name}")
    return default if found is None else str(found.get(f"{{{tag.namespace}}}val", ""))
