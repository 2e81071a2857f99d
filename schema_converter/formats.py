"""The formats of the specification, pydantic and zod, as regular expressions that match whole strings."""

from typing import NamedTuple


class Format(NamedTuple):
    """See `Language`, whose fields these are."""

    under_approximation: str
    over_approximation: str = "[^]*"
    max_length: int | None = None


_HEX = "[0-9A-Fa-f]"

# RFC 3339, without the year 0 and leap seconds, which date libraries reject.
_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_MULTIPLE_OF_FOUR = "(?:0[48]|[2468][048]|[13579][26])"
_DAY_OF_EVERY_YEAR = (
    r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
)
_DATE = rf"(?:{_YEAR}-{_DAY_OF_EVERY_YEAR}|(?:\d\d{_MULTIPLE_OF_FOUR}|{_MULTIPLE_OF_FOUR}00)-02-29)"
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(?:\.\d{{1,20}})?(?:[Zz]|[+-]{_CLOCK})"
_LOOSE_DATE = r"\d{4}-\d\d-\d\d"
_LOOSE_TIME = r"\d\d:\d\d:\d\d[^]*"


def _build_units(letters: str) -> str:
    """Any contiguous sequence of the units in `letters`, each after its count."""
    runs = [""]
    for letter in reversed(letters):
        runs.append(rf"\d{{1,9}}{letter}" + (f"(?:{runs[-1]})?" if runs[-1] else ""))
    return f"(?:{'|'.join(runs[1:])})"


_DURATION = (
    rf"P(?:{_build_units('YMD')}(?:T{_build_units('HMS')})?|T{_build_units('HMS')}|{_build_units('W')})"
)

_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"


def _build_ipv6() -> str:
    group = f"{_HEX}{{1,4}}"
    last_two = f"(?:{group}:{group}|{_IPV4})"
    forms = [f"(?:{group}:){{6}}{last_two}"]
    for after in range(8):
        head = f"(?:(?:{group}:){{0,{6 - after}}}{group})?" if after < 7 else ""
        tail = group * after if after < 2 else f"(?:{group}:){{{after - 2}}}{last_two}"
        forms.append(f"{head}::{tail}")
    return f"(?:{'|'.join(forms)})"


_IPV6 = _build_ipv6()

_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
# Hyphens as the third and fourth characters mark an encoded label, whose validity is not regular.
_HOSTNAME = rf"(?![^.]{{2}}--){_LABEL}(?:\.(?![^.]{{2}}--){_LABEL})*"

_NON_ASCII = r"\xa0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef\u{10000}-\u{1fffd}\u{20000}-\u{2fffd}"


def _build_email(extra_letters: str) -> str:
    """RFC 5321, or RFC 6531 with `extra_letters` before the `@`."""
    atom = f"[A-Za-z0-9!#$%&'*+/=?^_`{{|}}~{extra_letters}-]+"
    quoted = rf'"(?:[ !#-\[\]-~{extra_letters}]|\\[ -~])+"'
    domain = rf"{_LABEL}(?:\.{_LABEL})*|\[(?:{_IPV4}|IPv6:{_IPV6})\]"
    return rf"(?:{atom}(?:\.{atom})*|{quoted})@(?:{domain})"


def _build_uri(extra_letters: str, relative: bool) -> str:
    """RFC 3986, or RFC 3987 with `extra_letters`."""

    def build_class(punctuation: str) -> str:
        return f"(?:[A-Za-z0-9._~!$&'()*+,;={extra_letters}{punctuation}-]|%{_HEX}{_HEX})"

    in_path = build_class(":@/")
    host = rf"(?:\[{_IPV6}\]|{build_class('')}*)"
    network = rf"//(?:{build_class(':')}*@)?{host}(?::\d{{0,5}})?(?:/{in_path}*)?"
    rootless = f"{build_class(':@')}{in_path}*"
    scheme = "[A-Za-z][A-Za-z0-9+.-]*:"
    start = f"{scheme}(?:{network}|/?(?:{rootless})?)"
    if relative:
        start = f"(?:{start}|{network}|/(?:{rootless})?|(?:{build_class('@')}+(?:/{in_path}*)?)?)"
    return rf"{start}(?:\?{build_class(':@/?')}*)?(?:#{build_class(':@/?')}*)?"


_VARIABLE = r"\w+(?:\.\w+)*(?::[1-9]\d{0,2}|\*)?"
_URI_TEMPLATE = (
    rf"(?:[!#$&(-;=?-\[\]_a-z~{_NON_ASCII}]|%{_HEX}{_HEX}|\{{[+#./;?&]?{_VARIABLE}(?:,{_VARIABLE})*\}})*"
)
_JSON_POINTER = "(?:/(?:[^~/]|~[01])*)*"


def _build_regex(depth: int) -> str:
    """Regular expressions that every dialect reads, with groups nested at most `depth` deep."""
    escape = r"\\[dDsSwWnrt^$\\.*+?()[\]{}|/]"
    member = rf"(?:[^\\[\]^-]|{escape}|a-[b-z]|A-[B-Z]|0-[1-9]|[1-8]-9)"
    atom = rf"[^\\^$*+?()[\]{{}}|]|{escape}|\[\^?{member}+-?\]"
    if depth:
        atom += rf"|\((?:\?:)?{_build_regex(depth - 1)}\)"
    count = r"\{(?:\d{1,3},?|[01],[1-9]\d{0,2}|\d,(?:9|[1-9]\d\d?)|2,[2-8]|3,[3-8]|4,[4-8])\}"
    return rf"(?:(?:{atom})(?:(?:[*+?]|{count})\??)?|[$^|])*"


_LOOSE_URI = "[A-Za-z][A-Za-z0-9+.-]*:[^ ]*"

_IPV4_PREFIX_LENGTH = r"(?:3[0-2]|[12]?\d)"
_IPV6_PREFIX_LENGTH = r"(?:12[0-8]|1[01]\d|[1-9]?\d)"
_IPV4_INTERFACE = f"{_IPV4}(?:/{_IPV4_PREFIX_LENGTH})?"
_IPV6_INTERFACE = f"{_IPV6}(?:/{_IPV6_PREFIX_LENGTH})?"


def _build_ipv4_network() -> str:
    """Addresses whose host bits, those after the prefix length, are zero."""
    forms = [f"{_IPV4}(?:/32)?"]
    for prefix_length in range(32):
        octet_count, bit_count = divmod(prefix_length, 8)
        partial_octet = "|".join(map(str, range(0, 256, 256 >> bit_count)))
        octets = [*[_OCTET] * octet_count, f"(?:{partial_octet})", *["0"] * (3 - octet_count)]
        forms.append(r"\.".join(octets) + f"/{prefix_length}")
    return f"(?:{'|'.join(forms)})"


def _build_ipv6_network() -> str:
    """Single addresses, and networks whose host bits are zero and end in `::`."""

    def match_lengths(minimum: int) -> str:
        return f"/(?:{'|'.join(map(str, range(minimum, 129)))})"

    forms = [f"{_IPV6}(?:/128)?", f"::{match_lengths(0)}"]
    for zero_bit_count in range(16):
        zero_digit_count, bit_count = divmod(zero_bit_count, 4)
        digits = "".join(f"{digit:x}{digit:X}" for digit in range(0, 16, 1 << bit_count))
        last_group = f"(?:{_HEX}{{0,{3 - zero_digit_count}}}[{digits}]{'0' * zero_digit_count}|0)"
        for group_count in range(7):
            lengths = match_lengths(16 * (group_count + 1) - zero_bit_count)
            forms.append(f"(?:{_HEX}{{1,4}}:){{{group_count}}}{last_group}::{lengths}")
    return f"(?:{'|'.join(forms)})"


def _build_uuid(version: int) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89ABab]{_HEX}{{3}}-{_HEX}{{12}}"


_IPV4_NETWORK, _IPV6_NETWORK = _build_ipv4_network(), _build_ipv6_network()
_BASE64_DIGIT = "[A-Za-z0-9+/]"
_BASE64 = f"(?:{_BASE64_DIGIT}{{4}})*(?:{_BASE64_DIGIT}{{2}}==|{_BASE64_DIGIT}{{3}}=)?"
_BASE64URL_DIGIT = "[A-Za-z0-9_-]"
# Outside quotes, only the letters of the Latin, Greek, Cyrillic and Han scripts.
_NAME_LETTERS = r"\w\xc0-\xd6\xd8-\xf6\xf8-\u02af\u0391-\u03a1\u03a3-\u03ce\u0400-\u0481\u4e00-\u9fff"
_DISPLAY_NAME = rf"""(?:[{_NAME_LETTERS}!#$%&'*+/=?^`{{|}}~-]+ )+|"[ !#-\[\]-~{_NON_ASCII}]+" """

FORMATS = {
    "date": Format(_DATE, _LOOSE_DATE),
    "time": Format(_TIME, _LOOSE_TIME),
    "date-time": Format(f"{_DATE}[Tt]{_TIME}", f"{_LOOSE_DATE}[Tt ]{_LOOSE_TIME}"),
    "duration": Format(_DURATION, "[+-]?P[^]*"),
    "email": Format(_build_email(""), "[^]*@[^]*"),
    "idn-email": Format(_build_email(_NON_ASCII), "[^]*@[^]*"),
    "hostname": Format(_HOSTNAME, r"(?:[\w.-]|[^\0-\x7f])+\n?", 253),
    "idn-hostname": Format(_HOSTNAME, r"(?:[\w.-]|[^\0-\x7f])+", 253),
    "ipv4": Format(_IPV4, r"\d+(?:\.\d+){3}"),
    "ipv6": Format(_IPV6, "[0-9A-Fa-f]*:[0-9A-Fa-f:.]+"),
    "uri": Format(_build_uri("", relative=False), _LOOSE_URI),
    "uri-reference": Format(_build_uri("", relative=True), "[^ ]*"),
    "iri": Format(_build_uri(_NON_ASCII, relative=False), _LOOSE_URI),
    "iri-reference": Format(_build_uri(_NON_ASCII, relative=True), "[^ ]*"),
    "uri-template": Format(_URI_TEMPLATE),
    "uuid": Format(f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}", "[^]{8}(?:-[^]{4}){3}-[^]{12,}"),
    "json-pointer": Format(_JSON_POINTER, _JSON_POINTER),
    "relative-json-pointer": Format(f"(?:0|[1-9]{{1,8}}0?)(?:#|{_JSON_POINTER})", r"\d[^]*"),
    "regex": Format(_build_regex(2)),
    # No draft defines these. pydantic and zod emit them, and reject other strings when they parse a value.
    **{f"uuid{version}": Format(_build_uuid(version)) for version in range(1, 9)},
    "ipv4interface": Format(_IPV4_INTERFACE),
    "ipv6interface": Format(_IPV6_INTERFACE),
    "ipv4network": Format(_IPV4_NETWORK),
    "ipv6network": Format(_IPV6_NETWORK),
    "ipvanyaddress": Format(f"{_IPV4}|{_IPV6}"),
    "ipvanyinterface": Format(f"{_IPV4_INTERFACE}|{_IPV6_INTERFACE}"),
    "ipvanynetwork": Format(f"{_IPV4_NETWORK}|{_IPV6_NETWORK}"),
    "name-email": Format(f"{_build_email('')}|(?:{_DISPLAY_NAME})?<{_build_email('')}>"),
    "multi-host-uri": Format(r"[A-Za-z][A-Za-z0-9+.-]*://[!#-;=?-\[\]_a-z~]+"),
    "fraction": Format(r"[+-]?\d+(?:/0*[1-9]\d*|\.\d+)?"),
    "base64": Format(_BASE64),
    "base64url": Format(
        f"(?:{_BASE64URL_DIGIT}{{4}})*(?:{_BASE64URL_DIGIT}{{2}}(?:==)?|{_BASE64URL_DIGIT}{{3}}=?)?"
    ),
    "jwt": Format(rf"eyJ{_BASE64URL_DIGIT}+\.{_BASE64URL_DIGIT}*\.{_BASE64URL_DIGIT}*"),
}

# The first draft that defines each format of the specification.
FIRST_DRAFTS = {
    **dict.fromkeys(("date-time", "email", "hostname", "ipv4", "ipv6", "uri"), 4),
    **dict.fromkeys(("uri-reference", "uri-template", "json-pointer"), 6),
    **dict.fromkeys(("date", "time", "idn-email", "idn-hostname", "iri", "iri-reference"), 7),
    **dict.fromkeys(("relative-json-pointer", "regex"), 7),
    **dict.fromkeys(("duration", "uuid"), 2019),
}
