"""The program when nobody watches it: streams that take nothing, and flags that a script has piled up."""

import os
import subprocess
import sys

import pytest

from testkit.support import ROOT

needs_full_device = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="this system has no /dev/full")


def shell(arguments, **options):
    command = ["sh", "-c", f'exec "$0" -m vlmconv {arguments}', sys.executable]
    return subprocess.run(command, cwd=ROOT, stderr=subprocess.PIPE, text=True, **options)


@pytest.mark.parametrize("arguments", ["--version", "inspect {} --json", "inspect absent.gguf --json"])
@pytest.mark.parametrize("redirection", [">&-", pytest.param(">/dev/full", marks=needs_full_device)])
def test_a_standard_output_that_takes_nothing(mmproj, arguments, redirection):
    done = shell(f"{arguments.format(mmproj)} {redirection}")
    [line] = done.stderr.splitlines()
    assert done.returncode == 2 and ("absent.gguf" if "absent" in arguments else "standard output") in line


def test_a_pipe_without_a_reader(mmproj):
    reader, writer = os.pipe()
    os.close(reader)
    done = shell(f"inspect {mmproj}", stdout=writer)
    os.close(writer)
    assert (done.returncode, done.stderr) == (2, "")


def test_a_closed_standard_error_changes_neither_status_nor_output():
    done = shell("inspect absent.gguf 2>&-", stdout=subprocess.PIPE)
    assert (done.returncode, done.stdout) == (2, "")


def test_a_flag_that_is_repeated_with_another_value_warns(cli, tiny):
    flags = ("--outtype", "f32", "--outtype=q8_0", "-o", "a.gguf", "--outfile", "a.gguf")
    outcome = cli("convert", tiny.save(), *flags, "--json")
    assert outcome.json["outtype"] == "q8_0"
    assert [line for line in outcome.err.splitlines() if "more than once" in line] == [
        "warning: --outtype is given more than once; 'q8_0' replaces 'f32'"
    ]
