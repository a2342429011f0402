//! The regular expressions of ARGREP: POSIX's extended ones over bytes, with the additions of TRE,
//! the library that Redis uses.
//!
//! The `regex` crate does the matching, in time linear in the text. Its syntax differs in many small
//! ways, so a pattern is first translated, and every error is found on the way.

use regex::bytes::RegexBuilder;

use crate::{Call, Error, Result};

pub const MAX_BYTES: usize = 2048;
const MAX_REPETITIONS: u64 = 255;
/// The total size of one command's expressions. An expression's *size* is the number of its atoms and
/// operators once all repetitions are written out, which its memory and its worst case follow.
const MAX_TOTAL_SIZE: u64 = 1 << 19;
/// The limit on the memory of one compiled expression, which no expression of that size needs.
const MAX_COMPILED_BYTES: usize = 256 << 20;
/// The cache of one expression's automaton.
const MAX_CACHE_BYTES: usize = 256 << 10;
/// How deep groups, alternatives and repetitions may nest. Compiling them takes stack.
const MAX_NESTING: u32 = 250;
/// Compiling takes about this much work, and one more unit for each unit of size.
const COMPILING_WORK: u64 = 30;
/// A step is one byte of text against one unit of size.
const STEPS_PER_WORK: u64 = 256;

const CLASS_NAMES: &[&str] = &[
    "alnum", "alpha", "blank", "cntrl", "digit", "graph", "lower", "print", "punct", "space",
    "upper", "xdigit",
];

// Clients may match these texts, so they are Redis's.
const MALFORMED: &str = "Invalid regexp";
const MISSING_BRACE: &str = "Missing '}'";
const BAD_BOUNDS: &str = "Invalid contents of {}";
const BAD_RANGE: &str = "Invalid character range";
const TOO_COMPLEX: &str = "Out of memory";

fn invalid(cause: &str) -> Error {
    Error::other(format_args!("invalid regular expression: {cause}"))
}

pub struct Regex {
    compiled: regex::bytes::Regex,
    size: u64,
}

impl Regex {
    /// Accounts for the search's worst case.
    pub fn is_found_in(&self, call: &mut Call, text: &[u8]) -> Result<bool> {
        call.txn.charge(self.size * text.len() as u64 / STEPS_PER_WORK)?;
        Ok(self.compiled.is_match(text))
    }
}

/// Compiles the expressions of one command.
pub struct Compiler {
    ignores_case: bool,
    size_left: u64,
}

impl Compiler {
    pub fn new(ignores_case: bool) -> Self {
        Self { ignores_case, size_left: MAX_TOTAL_SIZE }
    }

    pub fn compile(&mut self, call: &mut Call, pattern: &[u8]) -> Result<Regex> {
        if pattern.is_empty() {
            return Err(Error::other("regular expression is empty"));
        }
        let mut translator = Translator { rest: pattern, ..Translator::default() };
        translator.translate()?;
        let Translator { output, size, .. } = translator;
        self.size_left = self.size_left.checked_sub(size).ok_or_else(|| invalid(TOO_COMPLEX))?;
        call.txn.charge(COMPILING_WORK + size)?;
        let compiled = RegexBuilder::new(&output)
            .unicode(false)
            .dot_matches_new_line(true)
            .case_insensitive(self.ignores_case)
            .nest_limit(MAX_NESTING)
            .size_limit(MAX_COMPILED_BYTES)
            .dfa_size_limit(MAX_CACHE_BYTES)
            .build();
        Ok(Regex { compiled: compiled.map_err(|_| invalid(TOO_COMPLEX))?, size })
    }
}

struct Group {
    /// It was opened by options such as `(?i)`, and ends with the group around it.
    is_implicit: bool,
    /// Whether `(?n)` holds in it, so that `.` and `[^a]` match no line break.
    excludes_newline: bool,
    size_before: u64,
}

#[derive(Default)]
struct Translator<'a> {
    rest: &'a [u8],
    output: String,
    size: u64,
    /// The size of what a repetition would apply to here. It is zero at the start of a branch.
    operand_size: u64,
    open_groups: Vec<Group>,
    /// How many groups a back reference could name.
    captures: u8,
}

impl<'a> Translator<'a> {
    fn translate(&mut self) -> Result<()> {
        while let Some(byte) = self.next() {
            match byte {
                b'(' => self.open_group()?,
                b')' if self.is_in_parentheses() => self.close_groups(),
                b'|' => {
                    self.atom("|");
                    self.operand_size = 0;
                }
                b'*' => self.repeat(0, None)?,
                b'+' => self.repeat(1, None)?,
                b'?' => self.repeat(0, Some(1))?,
                b'{' => self.bounds()?,
                b'[' => self.bracket()?,
                b'\\' => self.escape()?,
                b'.' => self.atom("."),
                b'^' => self.atom("^"),
                b'$' => self.atom("$"),
                _ => self.literal(byte),
            }
        }
        if self.is_in_parentheses() {
            return Err(invalid("Missing ')'"));
        }
        self.close_groups();
        Ok(())
    }

    fn next(&mut self) -> Option<u8> {
        self.rest.split_off_first().copied()
    }

    fn accept(&mut self, prefix: &[u8]) -> bool {
        self.rest.strip_prefix(prefix).map(|rest| self.rest = rest).is_some()
    }

    /// Takes the bytes up to `end`, and that too. Without an `end` it takes nothing.
    fn take_until(&mut self, end: &[u8]) -> Option<&'a [u8]> {
        let (taken, rest) = self.rest.split_at(memchr::memmem::find(self.rest, end)?);
        self.rest = &rest[end.len()..];
        Some(taken)
    }

    /// Takes up to `most` digits, if there are any. The number saturates.
    fn number(&mut self, radix: u32, most: usize) -> Option<u64> {
        let digits =
            self.rest.iter().take(most).map_while(|byte| char::from(*byte).to_digit(radix));
        let (count, number) = digits.fold((0, 0u64), |(count, number), digit| {
            (count + 1, number.saturating_mul(radix.into()).saturating_add(digit.into()))
        });
        self.rest = &self.rest[count..];
        (count > 0).then_some(number)
    }

    fn atom(&mut self, text: &str) {
        self.output.push_str(text);
        self.size = self.size.saturating_add(1);
        self.operand_size = 1;
    }

    fn literal(&mut self, byte: u8) {
        self.atom(&format!(r"\x{byte:02x}"));
    }

    fn is_in_parentheses(&self) -> bool {
        self.open_groups.iter().any(|group| !group.is_implicit)
    }

    fn excludes_newline(&self) -> bool {
        self.open_groups.last().is_some_and(|group| group.excludes_newline)
    }

    /// Goes on after `(`.
    fn open_group(&mut self) -> Result<()> {
        if self.accept(b"?#") {
            self.take_until(b")").ok_or_else(|| invalid(MALFORMED))?;
            self.operand_size = 0;
            return Ok(());
        }
        let mut group = Group {
            is_implicit: false,
            excludes_newline: self.excludes_newline(),
            size_before: self.size,
        };
        self.output.push_str("(?:");
        if self.accept(b"?") {
            self.options(&mut group)?;
        } else {
            self.captures = self.captures.saturating_add(1);
        }
        self.open_groups.push(group);
        self.operand_size = 0;
        Ok(())
    }

    /// Goes on after `(?`.
    fn options(&mut self, group: &mut Group) -> Result<()> {
        let mut is_on = true;
        loop {
            match self.next() {
                Some(b'-') => is_on = false,
                Some(b'i') => self.output.push_str(if is_on { "(?i)" } else { "(?-i)" }),
                Some(b'n') => {
                    self.output.push_str(if is_on { "(?-s)" } else { "(?s)" });
                    group.excludes_newline = is_on;
                }
                // These choose among matches, and only whether there is one counts here.
                Some(b'r' | b'U') => {}
                Some(end @ (b':' | b')')) => {
                    group.is_implicit = end == b')';
                    return Ok(());
                }
                _ => return Err(invalid(MALFORMED)),
            }
        }
    }

    /// Closes the innermost parentheses, if there are any, and the implicit groups inside them.
    fn close_groups(&mut self) {
        while let Some(group) = self.open_groups.pop() {
            self.atom(")");
            self.operand_size = (self.size - group.size_before).max(1);
            if !group.is_implicit {
                break;
            }
        }
    }

    /// Goes on after `{`.
    fn bounds(&mut self) -> Result<()> {
        let least = self.number(10, usize::MAX);
        let has_comma = self.accept(b",");
        let most = if has_comma { self.number(10, usize::MAX) } else { least };
        if least.zip(most).is_some_and(|(least, most)| least > most) {
            return Err(invalid(BAD_BOUNDS));
        }
        if least.max(most) > Some(MAX_REPETITIONS) {
            return Err(invalid("Maximum repetition in {} larger than 255"));
        }
        match self.next() {
            Some(b'}') if least.is_some() || has_comma => self.repeat(least.unwrap_or(0), most),
            Some(_) => Err(invalid(BAD_BOUNDS)),
            None => Err(invalid(MISSING_BRACE)),
        }
    }

    fn repeat(&mut self, least: u64, most: Option<u64>) -> Result<()> {
        let is_lazy = self.accept(b"?");
        if !is_lazy && matches!(self.rest, [b'*' | b'+', ..]) {
            return Err(invalid("Invalid use of repetition operators"));
        }
        if self.operand_size == 0 {
            self.atom("(?:)");
        }
        let copies = most.unwrap_or(least).max(1);
        let added = self.operand_size.saturating_mul(copies - 1).saturating_add(1);
        self.size = self.size.saturating_add(added);
        self.operand_size = self.operand_size.saturating_add(added);
        let most = most.map(|most| most.to_string()).unwrap_or_default();
        self.output.push_str(&format!("{{{least},{most}}}"));
        Ok(())
    }

    /// Goes on after `[`. A backslash has no meaning here, and nor has a `]` or `-` that comes first.
    fn bracket(&mut self) -> Result<()> {
        let is_negated = self.accept(b"^");
        let mut items = String::new();
        loop {
            match *self.rest {
                [] => return Err(invalid("Missing ']'")),
                [b']', ..] if !items.is_empty() => break,
                [low, b'-', high, ..] if high != b']' => {
                    if low > high {
                        return Err(invalid(BAD_RANGE));
                    }
                    items.push_str(&format!(r"\x{low:02x}-\x{high:02x}"));
                    self.rest = &self.rest[3..];
                }
                [b'[', b'.' | b'=', ..] => return Err(invalid("Unknown collating element")),
                [b'[', b':', ..] => {
                    self.rest = &self.rest[2..];
                    let name = self.take_until(b":]").unwrap_or_default();
                    let name = CLASS_NAMES.iter().find(|known| known.as_bytes() == name);
                    let name = name.ok_or_else(|| invalid("Unknown character class name"))?;
                    items.push_str(&format!("[:{name}:]"));
                }
                [b'-', next, ..] if next != b']' && !items.is_empty() => {
                    return Err(invalid(BAD_RANGE));
                }
                [byte, ..] => {
                    items.push_str(&format!(r"\x{byte:02x}"));
                    self.rest = &self.rest[1..];
                }
            }
        }
        self.next();
        self.atom(&match is_negated {
            true if self.excludes_newline() => format!(r"[^\n{items}]"),
            true => format!("[^{items}]"),
            false => format!("[{items}]"),
        });
        Ok(())
    }

    /// Goes on after a backslash.
    fn escape(&mut self) -> Result<()> {
        match self.next().ok_or_else(|| invalid("Trailing backslash"))? {
            letter if b"afnrtdDsSwWbB<>".contains(&letter) => {
                self.atom(&format!(r"(?:\{})", char::from(letter)))
            }
            b'e' => self.literal(0x1b),
            b'x' => self.hexadecimal()?,
            b'Q' => {
                let quoted =
                    self.take_until(br"\E").unwrap_or_else(|| std::mem::take(&mut self.rest));
                quoted.iter().for_each(|byte| self.literal(*byte));
            }
            digit @ b'0'..=b'9' if digit - b'0' > self.captures => {
                return Err(invalid("Invalid back reference"));
            }
            b'0'..=b'9' => {
                return Err(Error::other("regular expression backreferences are not supported"));
            }
            other => self.literal(other),
        }
        Ok(())
    }

    /// Goes on after `\x`.
    fn hexadecimal(&mut self) -> Result<()> {
        let has_braces = self.accept(b"{");
        let code = self.number(16, if has_braces { usize::MAX } else { 2 }).unwrap_or(0);
        if has_braces && !self.accept(b"}") {
            return Err(invalid(MISSING_BRACE));
        }
        match u8::try_from(code) {
            Ok(byte) => self.literal(byte),
            // No byte has that code, so nothing matches.
            Err(_) => self.atom(r"[^\x00-\xff]"),
        }
        Ok(())
    }
}
