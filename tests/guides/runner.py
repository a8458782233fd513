"""Follows a page of the manual as its reader would, block by block, in the current folder.

| Block                                     | What `Page.follow` does with it                          |
| `sh`                                      | Runs its commands                                        |
| `python` or `yaml` that begins `# a.yaml` | Writes that file                                         |
| `python` with a `__main__` guard          | Runs it as a script                                      |
| Other `python`                            | Runs it, with the names that earlier snippets defined    |
| `text` that begins `folder/`              | Checks that the test's data is laid out like that        |
| Other `text`                              | Compares it with what the last block that ran printed    |
| Anything else                             | Fails: the page's walkthrough must say what the block is |
"""

import io
import re
import shlex
import shutil
import signal
import subprocess
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import NamedTuple

from guides.shapes import first_difference, shape

from helpers.configs import ROOT
from helpers.processes import environment, free_port, started, wait_until

PAGES = {path.stem.lower(): path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/guides/*.md"))]}
RUN = ("python", "torchrun", "vitkiln")
NOT_RUN = {
    "pip": "It would change the tests' environment. test_packaging.py installs the wheel.",
    "make": "It would install an environment and start the tests. The README's walkthrough runs the demo's command.",
    "sbatch": "There is no Slurm here. The script has tests of its own, against stand-ins.",
}
MOST_RANKS = 2


class Block(NamedTuple):
    language: str
    text: str
    line: int
    end: int  # Its last character's place in the page.

    @property
    def file_name(self):
        named = re.match(r"# (\S+\.(py|yaml))\n", self.text)
        return named[1] if named else None

    @property
    def is_tree(self):
        return self.language == "text" and re.match(r"\S+/\n", self.text) is not None


def read_blocks(text):
    """Return a page's fenced blocks."""
    fences = list(re.finditer(r"^```(\w*)\n(.*?)^```$", text, re.M | re.S))
    assert 2 * len(fences) == text.count("```"), "A fence is indented or not closed."
    return [Block(fence[1], fence[2], text.count("\n", 0, fence.start()) + 1, fence.end()) for fence in fences]


def expand(script, earlier=""):
    """Return the words of each command, as bash expands them after the script `earlier`. Nothing is executed."""
    record = "".join(rf'{name}() {{ printf "%s\0" {name} "$@"; echo; }}; ' for name in (*RUN, *NOT_RUN))
    program = f"PATH=/nonexistent; {record}\n{{ :\n{earlier}\n}} >/dev/null\n{script}"
    done = subprocess.run([shutil.which("bash"), "-euc", program], capture_output=True, text=True, env={})
    assert done.returncode == 0, done.stderr
    return [line.split("\0") for line in done.stdout.split("\0\n")[:-1]]


def local_launcher(flags):
    """Return torchrun's flags for a few ranks that meet on loopback."""
    flags = [*flags, "--local-addr=127.0.0.1"]
    if "--nproc_per_node" in flags:
        place = flags.index("--nproc_per_node") + 1
        flags[place] = str(min(int(flags[place]), MOST_RANKS))
    if "--rdzv-endpoint" not in flags and "--standalone" not in flags:
        flags += ["--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    return flags


def write_file(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def check_tree(text):
    """Assert that each file and folder of a drawn tree exists, apart from the names of photos."""
    top, *branches = text.splitlines()
    parents = [Path(top.split()[0].lstrip("/"))]
    assert parents[0].is_dir(), parents[0]
    for branch in branches:
        indent, name = re.match(r"(.*?── |)(\S+)", branch).groups()
        parents = parents[: len(indent) // 4]
        path = parents[-1] / name if parents else Path(name)
        assert name == "..." or any(shape(each.name) == shape(path.name) for each in path.parent.iterdir()), path
        parents.append(path)


class Page:
    """A page, and how far it has been followed."""

    def __init__(self, path):
        self.name, self.text = path.name, path.read_text()
        self.blocks = read_blocks(self.text)  # Those that are still to come.
        self.added = {}  # How commands are shrunk: one that has the key among its words gets the value appended.
        self.names = {}  # The globals of the Python snippets.
        self.variables = {}  # Added to the commands' environment.
        self.printed = ""
        self._place, self._shell = 0, ""

    def follow(self, until=None):
        """Do every block before the next place where the page says `until`, or else all that are left."""
        place = self.text.index(until, self._place) if until else len(self.text)
        while self.blocks and self.blocks[0].end <= place:
            self._do(self.blocks[0])
        self._place = place

    def _do(self, block):
        if block.language == "sh":
            commands = [command for command in self.take_commands() if command[0] not in NOT_RUN]
            self.printed = "".join(self.run(command) for command in commands)
        elif block.file_name:
            self.write(block.file_name)
        elif block.language == "python" and '__name__ == "__main__"' in block.text:
            self.write("script.py")
            self.run("python script.py")
        elif block.language == "python":
            with redirect_stdout(io.StringIO()) as output:
                exec(compile("\n" * block.line + self.take().text, self.name, "exec"), self.names)
            self.printed = output.getvalue()
        elif block.is_tree:
            check_tree(self.take().text)
        elif block.language == "text":
            self._compare(self.take().text, self.printed, block)
        else:
            raise AssertionError(f"{self.name}:{block.line}: this block is neither run, written nor compared.")

    def _compare(self, shown, printed, block):
        printed = printed.replace(f"{Path.cwd()}/", "")  # The pages shorten paths.
        difference = first_difference(shown, printed)
        assert not difference, f"{self.name}:{block.line}: {difference}\n\n{printed}"

    # What a walkthrough can do with the next block.

    def take(self):
        return self.blocks.pop(0)

    def take_commands(self):
        script = self.take().text
        commands = expand(script, self._shell)
        self._shell += script
        return commands

    def write(self, path, more=""):
        """Write the block into a file, followed by `more`. A drawn tree before it waits, since it shows that file."""
        block = self.blocks.pop(1 if self.blocks[0].is_tree else 0)
        write_file(path, block.text + more)

    def is_part_of(self, printed):
        """Compare the block with some consecutive lines of the text."""
        block = self.take()
        self._compare(f"...\n{block.text}...", printed, block)

    def is_table(self, path):
        """Compare the block with a CSV file."""
        block = self.take()
        # With spaces, the cells 129,118 are not taken for one number.
        self._compare(block.text.replace(",", " , "), Path(path).read_text().replace(",", " , "), block)

    def is_error_of(self, command):
        """Run a command that must fail, and compare the block with its error."""
        self.is_part_of(self.run(command, fails=True))

    # What it can do besides.

    def quotes(self, phrase, printed):
        """Assert that the page's prose has the phrase, and that it was printed."""
        assert phrase in " ".join(self.text.split()), f"{self.name} no longer says: {phrase}"
        assert shape(phrase) in shape(printed), f"{self.name}: this is not printed: {phrase}\n\n{printed}"

    def copy_file(self, name, page):
        """Write a file that another page shows."""
        (block,) = [block for block in read_blocks(PAGES[page].read_text()) if block.file_name == name]
        write_file(name, block.text)

    @contextmanager
    def start(self, command, before_start=None):
        """Start a command, given as text or as words. Its absolute paths are taken as below the current folder."""
        words = shlex.split(command) if isinstance(command, str) else command
        words = words + [word for key, more in self.added.items() if key in words for word in shlex.split(more)]
        program, *arguments = [word.removeprefix("/") for word in words]
        launcher = []
        if program == "vitkiln":
            arguments = ["-m", "vitkiln", *arguments]
        elif program == "torchrun":
            first = arguments.index("-m" if "-m" in arguments else "main.py")
            launcher, arguments = local_launcher(arguments[:first]), arguments[first:]
        print("$", shlex.join(words))
        env = environment() | {"PYTHONPATH": ""} | self.variables
        options = {"launcher": launcher, "env": env, "preexec_fn": before_start}
        with started(*arguments, script="tests/guides/interpreter.py", **options) as process:
            yield process

    def run(self, command, fails=False, before_start=None):
        """Run a command to its end, and return what it printed."""
        with self.start(command, before_start) as process:
            assert (process.wait(600) != 0) == fails, f"{self.name}: {command}\n\n{process.output()}"
            self.printed = process.output()
        return self.printed

    def interrupt(self, command):
        """Send a training run SIGTERM after its first logged step, and return what it printed."""
        with self.start(command) as process:
            wait_until(lambda: "images/s" in process.output(), process)
            process.send_signal(signal.SIGTERM)
            assert process.wait(120) != 0, process.output()
            return process.output()
