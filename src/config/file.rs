//! Reading a config file, in Redis's syntax or Pika's, and writing changed options back into it.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

/// The limit on nested includes, which also stops a file that includes itself.
const MAX_INCLUDE_DEPTH: usize = 16;
/// No more bad lines than this are listed for one file.
const MAX_BAD_LINES: usize = 100;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// The lines of a file, with their ends.
fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    let text = text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text);
    let end = if text.contains(&b'\n') { b'\n' } else { b'\r' };
    text.split_inclusive(move |byte| *byte == end)
}

/// A line's name, in lower case, and its values. `None` for a comment or an empty line.
fn parse(line: &[u8]) -> Result<Option<(String, Vec<String>)>> {
    let line = line.trim_ascii();
    if is_blank_or_comment(line) {
        return Ok(None);
    }
    let line = str::from_utf8(line).context("the line is not UTF-8")?;
    let (name, rest) = line.split_at(line.find([' ', '\t', ':']).unwrap_or(line.len()));
    // Redis's `bind ::1` and `requirepass :a` are not in Pika's form.
    let is_pikas = |value: &&str| {
        rest.starts_with(':') || value.chars().next().is_none_or(char::is_whitespace)
    };
    let after_colon = rest.trim_start().strip_prefix(':').filter(is_pikas);
    let values = match after_colon {
        // Pika has no quoting, and its values may be empty.
        Some(value) => vec![value.trim().into()],
        None => {
            let words = rutile_resp::split_line(rest.as_bytes()).context("unbalanced quotes")?;
            let words = words.into_iter().map(|word| String::from_utf8(word.to_vec()));
            words.collect::<Result<_, _>>().context("a value is not UTF-8")?
        }
    };
    Ok(Some((name.to_ascii_lowercase(), values)))
}

/// Where a file that is to be read is. As Redis works in `dir`, a relative path is looked for there
/// first, and then in the current folder.
pub fn locate(dir: &Path, path: &str) -> PathBuf {
    let inside = dir.join(path);
    if inside.is_file() { inside } else { path.into() }
}

#[derive(Debug, thiserror::Error)]
#[error("files include each other more than {MAX_INCLUDE_DEPTH} deep")]
struct TooDeep;

type Set<'a> = &'a mut dyn FnMut(&str, &[String]) -> Result<()>;

/// Calls `set` for each option in the file and those that it includes. An error names all bad lines.
pub fn read(path: &Path, set: Set) -> Result<()> {
    read_nested(path, set, &mut PathBuf::new(), 0)
}

/// `dir` is the value of the latest such line.
fn read_nested(path: &Path, set: Set, dir: &mut PathBuf, depth: usize) -> Result<()> {
    ensure!(depth < MAX_INCLUDE_DEPTH, TooDeep);
    each_line(path, |line| {
        let Some((name, values)) = parse(line)? else { return Ok(()) };
        let files = match (&*name, &values[..]) {
            ("include", [pattern]) if pattern.contains(['*', '?', '[']) => {
                let folder = glob::Pattern::escape(&dir.to_string_lossy());
                let inside = Path::new(&folder).join(pattern);
                let is_inside = glob::glob(&inside.to_string_lossy())?.next().is_some();
                let pattern = if is_inside { inside.to_string_lossy() } else { pattern.into() };
                glob::glob(&pattern)?.collect::<Result<_, _>>()?
            }
            ("include", [path]) => vec![locate(dir, path)],
            ("include", _) => bail!("`include` takes one path"),
            ("dir", [path]) => {
                *dir = path.into();
                return set(&name, &values);
            }
            _ => return set(&name, &values),
        };
        all_errors(files.iter().map(|path| read_nested(path, set, dir, depth + 1)))
    })
}

/// Calls `visit` with each line that is not empty or a comment. An error names all bad lines.
pub fn each_line(path: &Path, mut visit: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    let text = std::fs::read(path).with_context(|| format!("cannot read {path:?}"))?;
    ensure!(
        !text.contains(&0),
        "{path:?} has zero bytes, as a file in UTF-16 does: save it as UTF-8"
    );
    let lines = lines(&text)
        .map(<[u8]>::trim_ascii)
        .zip(1..)
        .filter(|(line, _)| !is_blank_or_comment(line));
    all_errors(
        lines.map(|(line, number)| visit(line).with_context(|| format!("{path:?}, line {number}"))),
    )
}

/// Goes on after an error, and then joins all errors into one, with a line for each.
fn all_errors(results: impl Iterator<Item = Result<()>>) -> Result<()> {
    let mut messages = Vec::new();
    for error in results.filter_map(Result::err).take(MAX_BAD_LINES) {
        // A file that includes itself twice would be read 65,536 times.
        if error.is::<TooDeep>() {
            return Err(error);
        }
        messages.push(format!("{error:#}"));
    }
    ensure!(messages.is_empty(), messages.join("\n"));
    Ok(())
}

fn is_blank_or_comment(line: &[u8]) -> bool {
    matches!(line, [] | [b'#', ..])
}

/// A value as one word of Redis's syntax.
pub fn quoted(value: &str) -> String {
    let is_plain = |c: char| c.is_ascii_graphic() && !matches!(c, '"' | '\'' | '\\');
    if !value.is_empty() && !value.starts_with(':') && value.chars().all(is_plain) {
        return value.into();
    }
    let escaped = value.chars().map(|c| match c {
        '"' | '\\' => format!("\\{c}"),
        _ if c.is_ascii_control() => format!("\\x{:02x}", c as u8),
        _ => c.into(),
    });
    format!("\"{}\"", escaped.collect::<String>())
}

/// Gives each option of `changes` its line, or with `None` no line, and keeps all else as it is.
/// `name_of` tells the option that a line's name stands for.
pub fn rewrite(
    path: &Path,
    changes: &BTreeMap<String, Option<String>>,
    name_of: impl Fn(&str) -> String,
) -> Result<()> {
    let text = std::fs::read(path)?;
    let end = if text.windows(2).any(|pair| pair == b"\r\n") { "\r\n" } else { "\n" };
    let (mut kept, mut places) = (Vec::<Vec<u8>>::new(), BTreeMap::new());
    for line in lines(&text) {
        match parse(line)?.map(|(name, _)| name_of(&name)) {
            Some(name) if changes.contains_key(&name) => {
                places.insert(name, kept.len());
                kept.push(Vec::new());
                continue;
            }
            // An included file could override what stands before it.
            Some(name) if name == "include" => places.clear(),
            _ => {}
        }
        let content = line.strip_suffix(b"\n").unwrap_or(line);
        kept.push([content.strip_suffix(b"\r").unwrap_or(content), end.as_bytes()].concat());
    }
    for (name, value) in changes {
        let Some(value) = value else { continue };
        let line = format!("{name} {value}{end}").into_bytes();
        match places.get(name) {
            Some(place) => kept[*place] = line,
            None => kept.push(line),
        }
    }
    replace(path, &kept.concat())
}

/// Replaces a file in one step, keeping its permissions and any link to it.
pub fn replace(path: &Path, contents: &[u8]) -> Result<()> {
    let mut file = atomic_write_file::AtomicWriteFile::open(path.canonicalize()?)?;
    file.write_all(contents)?;
    Ok(file.commit()?)
}
