"""Vendors the crates into a copy of the source, and accounts for their licences.

Usage: vendor.py SOURCE OUT

SOURCE gains vendor/, .cargo/config.toml and THIRD-PARTY. OUT gains `copyright`, the end of
debian/copyright, and `tags`, the spec's License and Provides.
"""

import json
import re
import shutil
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

# The licences that may be shipped, each with words that only its text has. Any other stops the
# build, so that a person reads it first.
LICENCES = {
    "Apache-2.0": None,
    "BSD-2-Clause": "Redistributions in binary form",
    "BSD-3-Clause": "Neither the name",
    "ISC": "Permission to use, copy, modify",
    "MIT": "Permission is hereby granted, free of charge",
    "Unicode-3.0": "UNICODE LICENSE V3",
    "Unlicense": "free and unencumbered software",
    "Zlib": "Altered source versions",
}
APACHE = "On Debian systems the full text is in /usr/share/common-licenses/Apache-2.0."
NOTICE = re.compile(r"^\s*Copyright\s+((?:\([cC]\)|©|\d{4}).*)$", re.MULTILINE)
CONFIG = """\
[source.crates-io]
replace-with = "vendored"

[source.vendored]
directory = "vendor"
"""


@dataclass
class Crate:
    name: str
    version: str
    licence: str
    authors: list[str]
    directory: Path

    def licence_names(self) -> set[str]:
        return set(re.findall(r"[\w.+-]+", self.licence)) - {"AND", "OR"}

    def licence_texts(self) -> list[str]:
        names = re.compile(r"(un)?licen[cs]e|copying|copyright|notice", re.IGNORECASE)
        files = sorted(
            path for path in self.directory.iterdir() if names.match(path.name)
        )
        return [
            path.read_text(encoding="utf-8").strip() for path in files if path.is_file()
        ]

    def holders(self) -> list[str]:
        notices = {
            line.strip()
            for text in self.licence_texts()
            for line in NOTICE.findall(text)
        }
        return sorted(notices) or self.authors or [f"The authors of {self.name}"]


def cargo(source: Path, *arguments: str) -> str:
    command = ["cargo", *arguments, "--locked", "--quiet"]
    return subprocess.run(
        command, cwd=source, check=True, stdout=subprocess.PIPE
    ).stdout.decode()


def needed(source: Path, edges: str) -> set[tuple[str, ...]]:
    """The names and versions that the product reaches by these kinds of dependency."""
    targets = [f"--target={cpu}-unknown-linux-gnu" for cpu in ("x86_64", "aarch64")]
    tree = cargo(
        source,
        "tree",
        "-puhca",
        "-puhca-ivshmem",
        "-puhca-plugin",
        "--prefix=none",
        "-e",
        edges,
        *targets,
    )
    return set(re.findall(r"^(\S+) v(\S+)", tree, re.MULTILINE))


def plain_licence(expression: str) -> str:
    """In SPDX's syntax, and without a choice that only adds permissions to one that remains."""
    return re.sub(
        r"(Apache-2\.0) WITH LLVM-exception OR \1",
        r"\1",
        expression.replace("/", " OR "),
    )


def vendor(source: Path) -> list[Crate]:
    cargo(source, "vendor", "--versioned-dirs")
    packages = json.loads(cargo(source, "metadata", "--format-version=1"))["packages"]
    (source / ".cargo").mkdir(exist_ok=True)
    with (source / ".cargo/config.toml").open("a") as config:
        config.write(CONFIG)
    return [
        Crate(
            package["name"],
            package["version"],
            plain_licence(package["license"] or "unstated"),
            package["authors"],
            source / "vendor" / f"{package['name']}-{package['version']}",
        )
        for package in packages
        if package["source"]
    ]


def trim(crate: Crate, is_built: bool) -> None:
    """Cargo wants every crate of the lock file, but only a manifest of one that it never builds."""
    sums = crate.directory / ".cargo-checksum.json"
    package_sum = json.loads(sums.read_text())["package"]
    if not is_built:
        manifest = (crate.directory / "Cargo.toml").read_bytes()
        shutil.rmtree(crate.directory)
        (crate.directory / "src").mkdir(parents=True)
        (crate.directory / "src/lib.rs").touch()
        (crate.directory / "Cargo.toml").write_bytes(manifest)
    # dh_clean deletes the first kind, and the source would then differ from its tarball. The
    # second are a crate's test binaries, which have no place in a source package.
    for pattern in ("*.orig", "*.dll"):
        for unwanted in crate.directory.rglob(pattern):
            unwanted.unlink()
    sums.write_text(json.dumps({"files": {}, "package": package_sum}))


def licence_text(name: str, crates: list[Crate]) -> str:
    words = LICENCES[name]
    if words is None:
        return APACHE
    users = [crate for crate in crates if name in crate.licence_names()]
    texts = [text for crate in users for text in crate.licence_texts() if words in text]
    if not texts:
        sys.exit(f"vendor.py: no crate has the text of {name}")
    return NOTICE.sub("", min(texts, key=len)).strip()


def debian_copyright(crates: list[Crate]) -> str:
    paragraphs = []
    for crate in crates:
        licence = re.sub(r"\((.*)\) AND", r"\1, AND", crate.licence)
        licence = licence.replace(" OR ", " or ").replace(" AND ", " and ")
        holders = "\n ".join(crate.holders())
        files = f"vendor/{crate.directory.name}/*"
        paragraphs.append(f"Files: {files}\nCopyright: {holders}\nLicense: {licence}")
    for name in sorted(set().union(*(crate.licence_names() for crate in crates))):
        lines = re.sub(r"\n\s*\n", "\n.\n", licence_text(name, crates))
        paragraphs.append(f"License: {name}\n{textwrap.indent(lines, ' ')}")
    return "".join(f"\n{paragraph}\n" for paragraph in paragraphs)


def third_party(crates: list[Crate]) -> str:
    users: dict[str, list[str]] = {}
    for crate in crates:
        fallback = f"{crate.licence}\nCopyright {', '.join(crate.holders())}"
        for text in crate.licence_texts() or [fallback]:
            users.setdefault(text, []).append(crate.directory.name)
    head = "uhca's binaries hold Rust's standard library (MIT OR Apache-2.0) and these crates.\n"
    rule = "=" * 79
    return head + "".join(
        f"\n{rule}\n{textwrap.fill(', '.join(names), 79, break_on_hyphens=False)}\n\n{text}\n"
        for text, names in users.items()
    )


def rpm_tags(crates: list[Crate]) -> str:
    terms = set()
    for crate in crates:
        for term in crate.licence.split(" AND "):
            choices = sorted(term.strip("()").split(" OR "))
            terms.add(f"({' OR '.join(choices)})" if len(choices) > 1 else term)
    lines = [f"License:        {' AND '.join(sorted(terms))}"]
    for crate in crates:
        version = crate.version.split("+")[0].replace("-", "~")
        lines.append(f"Provides:       bundled(crate({crate.name})) = {version}")
    return "\n".join(lines) + "\n"


def main(source: Path, out: Path) -> None:
    built_ids, linked_ids = (
        needed(source, "normal,build"),
        needed(source, "normal,no-proc-macro"),
    )
    built = []
    for crate in vendor(source):
        is_built = (crate.name, crate.version) in built_ids
        trim(crate, is_built)
        if is_built:
            if crate.licence_names() - LICENCES.keys():
                sys.exit(
                    f"vendor.py: {crate.name} has a licence not in LICENCES: {crate.licence}"
                )
            built.append(crate)
    linked = [crate for crate in built if (crate.name, crate.version) in linked_ids]
    (source / "THIRD-PARTY").write_text(third_party(linked), encoding="utf-8")
    (out / "copyright").write_text(debian_copyright(built), encoding="utf-8")
    (out / "tags").write_text(rpm_tags(linked), encoding="utf-8")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]))
