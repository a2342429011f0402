//! Mistakes in the repository that would silence other tests.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use glob::{Pattern, glob};
use libtest_mimic::Trial;
use tempfile::TempDir;

use crate::support::trial;

pub fn trials() -> Vec<Trial> {
    vec![
        trial("house_rules::no_unit_test_is_switched_off", no_unit_test_is_switched_off),
        trial("harness::a_switched_off_unit_test_is_found", a_switched_off_unit_test_is_found),
    ]
}

fn no_unit_test_is_switched_off() -> Result<()> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut manifests = find(root, "crates/**/Cargo.toml")?;
    ensure!(!manifests.is_empty(), "found no crates");
    manifests.extend([root.join("Cargo.toml"), root.join("fuzz/Cargo.toml")]);
    for manifest in manifests {
        let files = silenced_files(&manifest)?;
        ensure!(
            files.is_empty(),
            "{} has `test = false`, so the tests in {files:?} never run",
            manifest.display()
        );
    }
    Ok(())
}

fn find(folder: &Path, pattern: &str) -> Result<Vec<PathBuf>> {
    let folder = Pattern::escape(folder.to_str().context("the folder's name is not UTF-8")?);
    Ok(glob(&format!("{folder}/{pattern}"))?.collect::<Result<Vec<_>, _>>()?)
}

/// The files that hold tests and belong to a target with `test = false`.
fn silenced_files(manifest: &Path) -> Result<Vec<PathBuf>> {
    let package = manifest.parent().context("a manifest has no folder")?;
    let is_test = |line: &str| {
        ["#[test]", "#[tokio::test"].into_iter().any(|mark| line.trim_start().starts_with(mark))
    };
    let mut silenced = Vec::new();
    for table in format!("\n{}", fs::read_to_string(manifest)?).split("\n[") {
        if setting(table, "test") != Some("false") {
            continue;
        }
        let usual = if table.starts_with("lib]") { "src/lib.rs" } else { "src/main.rs" };
        for file in sources(&package.join(setting(table, "path").unwrap_or(usual)))? {
            if fs::read_to_string(&file)?.lines().any(is_test) {
                silenced.push(file);
            }
        }
    }
    Ok(silenced)
}

fn setting<'a>(table: &'a str, name: &str) -> Option<&'a str> {
    table.lines().find_map(|line| {
        let (key, value) = line.split('#').next()?.split_once('=')?;
        (key.trim() == name).then_some(value.trim().trim_matches('"'))
    })
}

/// A target's root and its modules. A library and a program can share a folder.
fn sources(root: &Path) -> Result<Vec<PathBuf>> {
    let folder = root.parent().context("a target has no folder")?;
    let text = fs::read_to_string(root).with_context(|| format!("reading {}", root.display()))?;
    let mut files = vec![root.to_path_buf()];
    for line in text.lines() {
        if let [.., "mod", name] = line.split_whitespace().collect::<Vec<_>>()[..]
            && let Some(name) = name.strip_suffix(';')
        {
            files.extend(find(folder, &format!("{name}.rs"))?);
            files.extend(find(folder, &format!("{name}/**/*.rs"))?);
        }
    }
    Ok(files)
}

fn a_switched_off_unit_test_is_found() -> Result<()> {
    let folder = TempDir::new()?;
    let (manifest, src) = (folder.path().join("Cargo.toml"), folder.path().join("src"));
    fs::create_dir_all(src.join("queue"))?;
    for (name, text) in [
        ("lib.rs", "pub mod queue;\n"),
        ("queue/mod.rs", "mod tests;\n"),
        ("queue/tests.rs", "#[test]\nfn pops() {}\n"),
        ("main.rs", "fn main() {}\n"),
        ("tool.rs", "mod flags;\n"),
        ("flags.rs", "    #[tokio::test(start_paused = true)]\n    async fn parses() {}\n"),
    ] {
        fs::write(src.join(name), text)?;
    }
    for (targets, expected) in [
        ("[lib]\ndoctest = false", None),
        ("[lib]\ndoctest = false\ntest = false", Some("queue/tests.rs")),
        ("[lib]\n\n[[bin]]\nname = \"made-up\"\ntest = false", None),
        ("[[bin]]\npath = \"src/tool.rs\"\ntest=false # slow", Some("flags.rs")),
    ] {
        fs::write(&manifest, format!("[package]\nname = \"made-up\"\n\n{targets}\n"))?;
        let found = silenced_files(&manifest)?;
        ensure!(found == Vec::from_iter(expected.map(|it| src.join(it))), "{targets}: {found:?}");
    }
    Ok(())
}
