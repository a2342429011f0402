//! `cjson.decode`. As in C, a zero byte ends the text.

use mlua::{MultiValue, Result, Value};

use super::json::{Choice, Settings};
use super::{MAX_DEPTH, STEPS_PER_VALUE};
use crate::native::{Call, one};
use crate::source::until_zero;

pub fn decode(call: &Call) -> Result<MultiValue> {
    let text = call.text(1)?;
    let text = text.as_bytes();
    if matches!(text[..], [0, _, ..] | [_, 0, ..]) {
        return Err(call.error("JSON parser does not support UTF-16 or UTF-32"));
    }
    let settings = Settings::in_use(call);
    let mut decoder = Decoder { call, settings, text: until_zero(&text), at: 0, token_at: 0 };
    let first = decoder.token()?;
    let value = decoder.value(first, 0)?;
    match decoder.token()? {
        Token::End => one(value),
        other => Err(decoder.unexpected("the end", &other)),
    }
}

enum Token {
    Punctuation(u8),
    Scalar(Value),
    End,
    Bad(&'static str),
}

struct Decoder<'a> {
    call: &'a Call<'a>,
    settings: Settings,
    text: &'a [u8],
    at: usize,
    /// Where the last token starts, or what is wrong with it.
    token_at: usize,
}

impl Decoder<'_> {
    fn unexpected(&self, expected: &str, token: &Token) -> mlua::Error {
        let found = match token {
            Token::Punctuation(b'{') => "T_OBJ_BEGIN",
            Token::Punctuation(b'}') => "T_OBJ_END",
            Token::Punctuation(b'[') => "T_ARR_BEGIN",
            Token::Punctuation(b']') => "T_ARR_END",
            Token::Punctuation(b':') => "T_COLON",
            Token::Punctuation(_) => "T_COMMA",
            Token::Scalar(Value::String(_)) => "T_STRING",
            Token::Scalar(Value::Number(_)) => "T_NUMBER",
            Token::Scalar(Value::Boolean(_)) => "T_BOOLEAN",
            Token::Scalar(_) => "T_NULL",
            Token::End => "T_END",
            Token::Bad(what) => what,
        };
        let position = self.token_at + 1;
        self.call.error(format!("Expected {expected} but found {found} at character {position}"))
    }

    fn value(&mut self, first: Token, depth: usize) -> Result<Value> {
        match first {
            Token::Scalar(value) => Ok(value),
            Token::Punctuation(b'{') => self.table(b'}', depth + 1),
            Token::Punctuation(b'[') => self.table(b']', depth + 1),
            other => Err(self.unexpected("value", &other)),
        }
    }

    /// The rest of an object or array.
    fn table(&mut self, closer: u8, depth: usize) -> Result<Value> {
        if depth > MAX_DEPTH.min(self.settings.decode_depth as usize) {
            return Err(self.call.error(format!(
                "Found too many nested data structures ({depth}) at character {}",
                self.at
            )));
        }
        let (table, mut token) = (self.call.lua.create_table()?, self.token()?);
        if matches!(token, Token::Punctuation(byte) if byte == closer) {
            return Ok(Value::Table(table));
        }
        for index in 1.. {
            if closer == b']' {
                table.raw_seti(index, self.value(token, depth)?)?;
            } else {
                let (key, first) = self.key(token)?;
                table.raw_set(key, self.value(first, depth)?)?;
            }
            token = match self.token()? {
                Token::Punctuation(b',') => self.token()?,
                Token::Punctuation(byte) if byte == closer => break,
                other if closer == b']' => {
                    return Err(self.unexpected("comma or array end", &other));
                }
                other => return Err(self.unexpected("comma or object end", &other)),
            };
        }
        Ok(Value::Table(table))
    }

    /// A member's key, and the first token of its value.
    fn key(&mut self, first: Token) -> Result<(mlua::String, Token)> {
        let Token::Scalar(Value::String(key)) = first else {
            return Err(self.unexpected("object key string", &first));
        };
        match self.token()? {
            Token::Punctuation(b':') => Ok((key, self.token()?)),
            other => Err(self.unexpected("colon", &other)),
        }
    }

    fn token(&mut self) -> Result<Token> {
        let is_space = |byte: &&u8| matches!(byte, b' ' | b'\t' | b'\n' | b'\r');
        let spaces = self.text[self.at..].iter().take_while(is_space).count();
        self.call.meter().step(STEPS_PER_VALUE + spaces)?;
        self.at += spaces;
        self.token_at = self.at;
        let rest = &self.text[self.at..];
        let is_lenient = self.settings.decode_invalid_numbers == Choice::On;
        let (token, len) = match rest {
            [] => (Token::End, 0),
            [byte @ (b'{' | b'}' | b'[' | b']' | b':' | b','), ..] => {
                (Token::Punctuation(*byte), 1)
            }
            [b'"', ..] => return self.string(),
            _ if rest.starts_with(b"true") => (Token::Scalar(Value::Boolean(true)), 4),
            _ if rest.starts_with(b"false") => (Token::Scalar(Value::Boolean(false)), 5),
            _ if rest.starts_with(b"null") => (Token::Scalar(Value::NULL), 4),
            [b'-' | b'0'..=b'9', ..] if !is_lenient && is_beyond_json(rest) => {
                (Token::Bad("invalid number"), 0)
            }
            [first, ..]
                if matches!(first, b'-' | b'0'..=b'9') || is_lenient && is_beyond_json(rest) =>
            {
                match self.number(rest)? {
                    Some((number, len)) => (Token::Scalar(Value::Number(number)), len),
                    None => (Token::Bad("invalid number"), 0),
                }
            }
            _ => (Token::Bad("invalid token"), 0),
        };
        self.at += len;
        Ok(token)
    }

    /// The number at the start of `text` and its length, as C's `strtod` reads it.
    fn number(&self, text: &[u8]) -> Result<Option<(f64, usize)>> {
        let len = number_len(text);
        self.call.meter().step(len)?;
        let number = match str::from_utf8(&text[..len]).ok().and_then(|text| text.parse().ok()) {
            // Lua reads hexadecimal.
            None if len > 0 => self.call.lua.coerce_number(self.call.string(&text[..len])?)?,
            number => number,
        };
        Ok(number.map(|number| (number, len)))
    }

    fn string(&mut self) -> Result<Token> {
        let mut out = Vec::new();
        self.at += 1;
        let fault = loop {
            let rest = &self.text[self.at..];
            let plain = memchr::memchr2(b'"', b'\\', rest).unwrap_or(rest.len());
            self.call.meter().append(&mut out, &rest[..plain])?;
            self.at += plain;
            let (character, len) = match &rest[plain..] {
                [] => break "unexpected end of string",
                [b'"', ..] => {
                    self.at += 1;
                    return Ok(Token::Scalar(self.call.string(&out)?));
                }
                [_, byte @ (b'"' | b'\\' | b'/'), ..] => (char::from(*byte), 2),
                [_, b'b', ..] => ('\x08', 2),
                [_, b't', ..] => ('\t', 2),
                [_, b'n', ..] => ('\n', 2),
                [_, b'f', ..] => ('\x0c', 2),
                [_, b'r', ..] => ('\r', 2),
                escape @ [_, b'u', ..] => match unicode_escape(escape) {
                    Some(character) => (character, 6 * character.len_utf16()),
                    None => break "invalid unicode escape code",
                },
                _ => break "invalid escape code",
            };
            out.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes());
            self.at += len;
        };
        self.token_at = self.at;
        Ok(Token::Bad(fault))
    }
}

/// The character that one `\uXXXX` spells, or a pair of them.
fn unicode_escape(text: &[u8]) -> Option<char> {
    let units = text.chunks_exact(6).take(2).map_while(|escape| {
        let mut digits = escape.strip_prefix(b"\\u")?.iter();
        digits
            .try_fold(0u16, |unit, digit| Some(unit << 4 | char::from(*digit).to_digit(16)? as u16))
    });
    char::decode_utf16(units).next()?.ok()
}

fn starts_with_word(text: &[u8], word: &str) -> bool {
    text.get(..word.len()).is_some_and(|start| start.eq_ignore_ascii_case(word.as_bytes()))
}

/// Whether the text starts like a number that C reads and JSON forbids.
fn is_beyond_json(text: &[u8]) -> bool {
    let unsigned = text.strip_prefix(b"-").unwrap_or(text);
    text.starts_with(b"+")
        || matches!(unsigned, [b'0', b'x' | b'X' | b'0'..=b'9', ..])
        || starts_with_word(unsigned, "inf")
        || starts_with_word(unsigned, "nan")
}

/// The length of the longest start of `text` that is a number in C.
fn number_len(text: &[u8]) -> usize {
    let sign = |at: usize| usize::from(matches!(text.get(at), Some(b'+' | b'-')));
    let digits = |at: usize, radix| {
        text.iter().skip(at).take_while(|byte| char::from(**byte).is_digit(radix)).count()
    };
    let finite = |start: usize, radix, exponent_mark: &str| {
        let whole = digits(start, radix);
        let has_point = text.get(start + whole) == Some(&b'.');
        let fraction = if has_point { digits(start + whole + 1, radix) } else { 0 };
        let end = start + whole + usize::from(has_point) + fraction;
        let exponent_at = end + 1 + sign(end + 1);
        (whole + fraction > 0).then(|| match digits(exponent_at, 10) {
            len @ 1.. if starts_with_word(&text[end..], exponent_mark) => exponent_at + len,
            _ => end,
        })
    };
    let (start, unsigned) = (sign(0), &text[sign(0)..]);
    let named =
        ["infinity", "inf", "nan"].into_iter().find(|name| starts_with_word(unsigned, name));
    named
        .map(|name| start + name.len())
        .or_else(|| starts_with_word(unsigned, "0x").then(|| finite(start + 2, 16, "p")).flatten())
        .or_else(|| finite(start, 10, "e"))
        .unwrap_or(0)
}
