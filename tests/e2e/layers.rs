//! Dependencies point one way: between crates, and between the modules of a crate.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use uhca_tests::repository;

type Module = Vec<String>;

fn entries(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path())
}

/// Gives the source of each module below `dir`, without its comments and unit tests.
fn read_modules(dir: &Path, parent: &[String], all: &mut BTreeMap<Module, String>) {
    for path in entries(dir) {
        let name = path.file_stem().unwrap().to_str().unwrap();
        let mut module = parent.to_vec();
        if !["lib", "main", "mod"].contains(&name) {
            module.push(name.into());
        }
        if path.is_dir() {
            read_modules(&path, &module, all);
        } else if path.extension().is_some_and(|it| it == "rs") && name != "tests" {
            let text = fs::read_to_string(&path).unwrap();
            let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap().lines();
            all.insert(module, code.filter(|it| !it.trim_start().starts_with("//")).collect());
        }
    }
}

/// Adds the paths of the `use` tree at the start of `text`, and returns the text behind it.
fn parse_paths<'a>(text: &'a str, mut path: Module, found: &mut Vec<Module>) -> &'a str {
    let text = text.trim_start();
    if let Some(mut rest) = text.strip_prefix('{') {
        while !rest.trim_start().starts_with('}') {
            rest = parse_paths(rest, path.clone(), found);
            rest = rest[rest.find([',', '}']).unwrap()..].trim_start_matches(',');
        }
        return &rest.trim_start()[1..];
    }
    let end = text.find(|it: char| !it.is_alphanumeric() && it != '_').unwrap_or(text.len());
    match &text[..end] {
        "crate" => path.clear(),
        "super" => _ = path.pop(),
        name => path.push(name.into()),
    }
    match text[end..].strip_prefix("::") {
        Some(rest) => parse_paths(rest, path, found),
        None => {
            found.push(path);
            &text[end..]
        }
    }
}

/// Gives the modules that are in a cycle of siblings. A parent and its child may use each other.
fn cycles(modules: &BTreeMap<Module, String>) -> BTreeSet<String> {
    let mut edges = BTreeSet::new();
    for (module, code) in modules {
        let mut used = Vec::new();
        for (at, _) in code.match_indices("crate::").chain(code.match_indices("super::")) {
            if !code[..at].ends_with("::") {
                parse_paths(&code[at..], module.clone(), &mut used);
            }
        }
        for path in used {
            let common = module.iter().zip(&path).take_while(|(a, b)| a == b).count();
            if let (Some(from), Some(to)) = (module.get(..=common), path.get(..=common))
                && modules.contains_key(to)
            {
                edges.insert((from.join("::"), to.join("::")));
            }
        }
    }
    loop {
        let (users, used): (BTreeSet<_>, BTreeSet<_>) = edges.iter().cloned().unzip();
        let before = edges.len();
        edges.retain(|(from, to)| used.contains(from) && users.contains(to));
        if edges.len() == before {
            return edges.iter().map(|(from, to)| format!("{from} -> {to}")).collect();
        }
    }
}

#[test]
fn no_modules_import_each_other() {
    let mut found = BTreeMap::new();
    for package in ["eventd", "provider"].iter().flat_map(|it| entries(&repository().join(it))) {
        let mut modules = BTreeMap::new();
        read_modules(&package.join("src"), &[], &mut modules);
        found.insert(package, cycles(&modules));
    }
    found.retain(|_, cycles| !cycles.is_empty());
    assert!(found.is_empty(), "{found:#?}");
}

#[test]
fn the_check_finds_a_cycle() {
    let sources = [("a", "use crate::{b::B, c};"), ("b", "super::a::f()"), ("c", "")];
    let modules = sources.map(|(name, code)| (vec![name.to_owned()], code.to_owned()));
    assert_eq!(cycles(&modules.into()), ["a -> b".to_owned(), "b -> a".to_owned()].into());
}

#[test]
fn the_hal_and_the_engine_know_no_daemon() {
    for name in ["engine", "hal", "memory", "sys"] {
        let manifest = repository().join("provider").join(name).join("Cargo.toml");
        let manifest = fs::read_to_string(manifest).unwrap();
        assert!(!manifest.contains("uhca-control") && !manifest.contains("uhca-ipc"), "{name}");
    }
}
