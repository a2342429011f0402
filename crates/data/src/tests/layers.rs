//! Imports go only downward.

use std::fs;
use std::path::Path;

/// From the lowest up.
const LAYERS: [&str; 9] = [
    "encoding",
    "keyspace",
    "types",
    "system",
    "registry",
    "change_log",
    "transfer",
    "audit",
    "migration",
];

/// The lines of a file that name a higher layer, or that hide the layer by going through the root.
fn offending_lines<'s>(file: &Path, source: &'s str) -> Vec<&'s str> {
    let module = file.with_extension("");
    let layer = LAYERS.iter().position(|layer| module.starts_with(layer));
    let allowed = &LAYERS[..=layer.unwrap_or_else(|| panic!("{file:?} is in no layer"))];
    let depth = module.iter().filter(|part| *part != "mod").count();
    let way_to_root = "super::".repeat(depth);
    let is_allowed = |path: &str| {
        let first = path.split(|c: char| !c.is_alphanumeric() && c != '_').next();
        first.is_some_and(|first| allowed.contains(&first))
    };
    let without_tests = source.split("#[cfg(test)]\nmod tests {").next().unwrap_or_default();
    without_tests
        .lines()
        .filter(|line| !line.trim_start().starts_with("//"))
        .filter(|line| {
            line.contains(&way_to_root) || !line.split("crate::").skip(1).all(is_allowed)
        })
        .collect()
}

/// Returns how many files it has checked.
fn check_folder(root: &Path, folder: &Path) -> usize {
    let mut checked = 0;
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        let file = path.strip_prefix(root).unwrap();
        if file == Path::new("lib.rs") || file.file_stem().is_some_and(|stem| stem == "tests") {
            continue;
        }
        if path.is_dir() {
            checked += check_folder(root, &path);
        } else if file.extension().is_some_and(|extension| extension == "rs") {
            let source = fs::read_to_string(&path).unwrap();
            assert_eq!(offending_lines(file, &source), [""; 0], "in {file:?}");
            checked += 1;
        }
    }
    checked
}

#[test]
fn no_layer_imports_from_one_above_it() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    assert!(check_folder(&root, &root) > LAYERS.len());
}

#[test]
fn each_way_up_is_noticed() {
    for (file, line, offends) in [
        ("keyspace/share.rs", "use crate::encoding::layout;", false),
        ("keyspace/share.rs", "use super::txn::Txn;", false),
        ("keyspace/share.rs", "use crate::types::hash;", true),
        ("keyspace/share.rs", "let all = &crate::registry::REGISTRY;", true),
        ("keyspace/share.rs", "use crate::Hash;", true),
        ("keyspace/share.rs", "use crate::{encoding, types};", true),
        ("keyspace/share.rs", "use super::super::types;", true),
        ("keyspace/mod.rs", "use super::types;", true),
    ] {
        assert_eq!(!offending_lines(Path::new(file), line).is_empty(), offends, "{line}");
    }
}
