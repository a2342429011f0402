//! Splits a typed line into words. Inline commands and config files share these quoting rules.

use bytes::Bytes;

/// Returns the words of `line`, or `None` if a quote is left open or runs into the next word.
pub fn split_line(line: &[u8]) -> Option<Vec<Bytes>> {
    let mut words = Vec::new();
    let mut rest = line.trim_ascii_start();
    while !rest.is_empty() {
        let mut word = Vec::new();
        rest = read_word(rest, &mut word)?.trim_ascii_start();
        words.push(word.into());
    }
    Some(words)
}

fn read_word<'a>(mut rest: &'a [u8], word: &mut Vec<u8>) -> Option<&'a [u8]> {
    loop {
        match rest {
            [] | [b' ' | b'\t' | b'\r' | b'\n', ..] => return Some(rest),
            [quote @ (b'"' | b'\''), tail @ ..] => {
                let after = read_quoted(*quote, tail, word)?;
                return after.first().is_none_or(u8::is_ascii_whitespace).then_some(after);
            }
            [byte, tail @ ..] => {
                word.push(*byte);
                rest = tail;
            }
        }
    }
}

fn read_quoted<'a>(quote: u8, mut rest: &'a [u8], word: &mut Vec<u8>) -> Option<&'a [u8]> {
    loop {
        let (byte, tail) = match rest {
            [] => return None,
            [byte, tail @ ..] if *byte == quote => return Some(tail),
            [b'\\', escape @ ..] if quote == b'"' => unescape(escape)?,
            [b'\\', b'\'', tail @ ..] => (b'\'', tail),
            [byte, tail @ ..] => (*byte, tail),
        };
        word.push(byte);
        rest = tail;
    }
}

fn unescape(escape: &[u8]) -> Option<(u8, &[u8])> {
    let nibble = |byte: &u8| char::from(*byte).to_digit(16);
    if let [b'x', high, low, tail @ ..] = escape
        && let (Some(high), Some(low)) = (nibble(high), nibble(low))
    {
        return Some(((high * 16 + low) as u8, tail));
    }
    let (letter, tail) = escape.split_first()?;
    let byte = match letter {
        b'n' => b'\n',
        b'r' => b'\r',
        b't' => b'\t',
        b'b' => 0x08,
        b'a' => 0x07,
        other => *other,
    };
    Some((byte, tail))
}

#[cfg(test)]
mod tests {
    use super::split_line;

    #[test]
    fn quotes_and_escapes() {
        let words = split_line(br#"  set "a \x41\n\"" 'it\'s\n' "" x"y z" "#).unwrap();
        assert_eq!(words, ["set", "a A\n\"", "it's\\n", "", "xy z"]);
    }

    #[test]
    fn unbalanced_quotes() {
        for line in [r#"get "a"#, "get 'a", r#"get "a"b"#, r#"get "a\"#] {
            assert_eq!(split_line(line.as_bytes()), None, "{line}");
        }
    }
}
