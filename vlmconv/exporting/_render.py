"""A script that renders one chat template within limits: a JSON request on stdin, a JSON list on stdout.

Jinja's sandbox limits neither time nor memory, so the template runs in a process that can be ended. It imports nothing
of vlmconv, to start quickly.
"""

import faulthandler
import json
import re
import sys
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError
from jinja2.sandbox import ImmutableSandboxedEnvironment


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _tojson(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _results(source: str, requests: list[dict[str, Any]], most_characters: int) -> list[dict[str, object]]:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"], optimized=False
    )
    environment.filters["tojson"] = _tojson
    # transformers' own tag, which marks the answers for training and renders as a plain block.
    source = re.sub(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})", r"\1with\2", source)
    template = None
    results: list[dict[str, object]] = []
    for variables in requests:
        now = datetime.fromisoformat(variables.pop("now")) if "now" in variables else datetime.now()
        try:
            template, text = template or environment.from_string(source), ""
            for part in template.generate(variables, raise_exception=_raise_exception, strftime_now=now.strftime):
                if len(text) + len(part) > most_characters:
                    raise MemoryError
                text += part
            results.append({"text": text})
        except MemoryError:
            return [{"limit": "size"}]
        except TemplateSyntaxError as error:
            results.append({"error": f"{error.message} (line {error.lineno})"[:300], "syntax": True})
        except Exception as error:  # A template is a program, and may raise anything.
            results.append({"error": str(error)[:300]})
    return results


def main() -> None:
    request = json.load(sys.stdin)
    if sys.platform != "win32":
        import resource

        with suppress(ValueError, OSError):  # macOS has no such limit.
            resource.setrlimit(resource.RLIMIT_DATA, (request["memory"], request["memory"]))
    faulthandler.dump_traceback_later(request["seconds"], exit=True)  # Also if the parent is killed.
    json.dump(_results(request["template"], request["requests"], request["characters"]), sys.stdout)


if __name__ == "__main__":
    main()
