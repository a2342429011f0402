//! The parsers that need no database.

use bytes::{Bytes, BytesMut};
use rutile_data::glob;
use rutile_kv_embedded::fuzzing;
use rutile_resp::{Parser, ProtocolError};
use rutiledb::Config;

use crate::owned;

/// Requests must parse alike however they are cut.
pub fn resp(input: &[u8]) {
    let parse = |step: usize| -> Result<Vec<Vec<Bytes>>, ProtocolError> {
        let (mut parser, mut buffer, mut requests) =
            (Parser::default(), BytesMut::new(), Vec::new());
        for piece in input.chunks(step) {
            buffer.extend_from_slice(piece);
            while let Some(request) = parser.next(&mut buffer)? {
                assert!(!request.is_empty());
                requests.push(request);
            }
        }
        Ok(requests)
    };
    assert_eq!(parse(usize::MAX), parse(1 + input.len() % 7));
}

pub fn resp_seeds() -> Vec<Vec<u8>> {
    owned(&[b"*2\r\n$3\r\nGET\r\n$1\r\nk\r\n*0\r\n*-1\r\n", b"set \"a\\x41\\n\" 'b\\'c'\r\nping\n"])
}

pub fn config(input: &[u8]) {
    // These two name other files to read.
    let lower = String::from_utf8_lossy(input).to_ascii_lowercase();
    if lower.contains("include") || lower.contains("aclfile") {
        return;
    }
    let file = tempfile::NamedTempFile::new().expect("a temporary file");
    std::fs::write(&file, input).expect("room for a small file");
    if let Err(error) = Config::from_args([file.path()]) {
        assert!(!error.to_string().is_empty());
    }
}

pub fn config_seeds() -> Vec<Vec<u8>> {
    let mut seeds = owned(&[
        b"\xef\xbb\xbf# comment\r\nPort : 7000\r\ndir \"a b\"\r\ncache-size 1GB\r\nsave 900 1\r\n",
        b"user ann on >secret ~a* %R~b &c +@read -get +config|get (~x +set)\nzset-auto-del-cron 22-02\n",
    ]);
    seeds.extend(Config::options().iter().map(|it| format!("{} {:?}", it.name, it.default).into()));
    seeds
}

/// Frames with the right checksums are applied or called malformed, and nothing else goes wrong.
pub fn log(input: &[u8]) {
    if let Err(error) = fuzzing::replay(input) {
        assert_eq!(error.kind(), std::io::ErrorKind::InvalidData);
    }
}

pub fn log_seeds() -> Vec<Vec<u8>> {
    assert_eq!(fuzzing::replay(&fuzzing::seed()).ok(), Some(2));
    vec![fuzzing::seed()]
}

/// The input is a pattern, a zero byte and a text. Without classes, a plain matcher must agree.
pub fn glob(input: &[u8]) {
    let mut parts = input.splitn(2, |byte| *byte == 0);
    let (pattern, text) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
    let found = glob::is_affordable(pattern).then(|| glob::matches(pattern, text));
    if text.is_empty() || input.len() > 200 || pattern.iter().any(|byte| b"[\\".contains(byte)) {
        return;
    }
    // Which starts of the text the pattern so far matches.
    let mut reached: Vec<bool> = (0..=text.len()).map(|len| len == 0).collect();
    for element in pattern {
        let reaches = |len: usize| match element {
            b'*' => reached[..=len].contains(&true),
            _ => len > 0 && reached[len - 1] && (*element == b'?' || *element == text[len - 1]),
        };
        reached = (0..=text.len()).map(reaches).collect();
    }
    assert_eq!(found, Some(reached[text.len()]));
}

pub fn glob_seeds() -> Vec<Vec<u8>> {
    owned(&[b"a*b?c*\0axbbyc", b"[^a-c]\\**[x\\]-\0d*yx"])
}
