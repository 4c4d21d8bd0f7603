"""JSON as editors and training scripts leave it: any Unicode encoding, any line ends, `Infinity` and `NaN`."""

import json
from collections import Counter
from typing import Any

from vlmconv.core.errors import SourceError
from vlmconv.core.text import quoted
from vlmconv.sources import limits


def parse_object(raw: bytes, where: str, limit: limits.JsonLimit, *, unique: bool = False) -> dict[str, Any]:
    data = parse_json(raw, where, limit, unique=unique)
    if not isinstance(data, dict):
        raise SourceError(f"{where} must hold a JSON object, but holds {quoted(data, 40)}")
    return data


def parse_json(raw: bytes, where: str, limit: limits.JsonLimit, *, unique: bool = False) -> Any:
    """A repeated key takes its last value, as in transformers, unless keys must be `unique`."""
    if len(raw) > limit.values and sum(map(raw.count, b",[{")) > limit.values:
        raise SourceError(f"{where} holds more than {limit.values:,} values, which is the limit")
    too_deep = SourceError(f"{where} nests more than {limits.NESTING} levels deep, which is the limit")
    try:
        data = json.loads(raw, object_pairs_hook=_without_repeats if unique else None)
    except RecursionError:
        raise too_deep from None
    except json.JSONDecodeError as error:
        cause = f"{error.msg} (line {error.lineno}, column {error.colno})" if raw.strip() else "it is empty"
        raise SourceError(f"{where} is not valid JSON: {cause}") from None
    except UnicodeDecodeError as error:
        raise not_unicode(where, error) from None
    except ValueError as error:
        raise SourceError(f"{where} is not valid JSON: {error}") from None
    if _nests_deeper([data], limits.NESTING):
        raise too_deep
    return data


def not_unicode(where: str, error: UnicodeDecodeError) -> SourceError:
    return SourceError(f"{where} is not UTF-8 or UTF-16 text (byte {error.start}). Save it as UTF-8")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    data = dict(pairs)
    if len(data) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {quoted(key)} stands twice")
    return data


def _nests_deeper(values: list[Any], depth: int) -> bool:
    level: list[Any] = [values]
    for _ in range(depth + 1):
        level = [
            value
            for container in level
            for value in (container.values() if type(container) is dict else container)
            if type(value) is dict or type(value) is list
        ]
    return bool(level)
