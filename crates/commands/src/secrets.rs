//! Keeps passwords out of SLOWLOG and MONITOR.

use bytes::Bytes;

use crate::args::Word;

const REDACTED: Bytes = Bytes::from_static(b"(redacted)");

/// A request's words, without any that may be a secret.
pub fn redacted(command: &str, words: &[Bytes]) -> Vec<Bytes> {
    let mut shown = words.to_vec();
    let mut hide = |first: usize, count| {
        shown.iter_mut().skip(first).take(count).for_each(|word| *word = REDACTED)
    };
    match command {
        "auth" => hide(1, usize::MAX),
        "acl|setuser" | "acl|getuser" | "acl|deluser" | "acl|dryrun" => hide(2, usize::MAX),
        "hello" | "migrate" | "config|set" => {
            for (index, word) in words.iter().enumerate() {
                let name: Vec<u8> = Word::new(word)
                    .iter()
                    .map(|byte| if *byte == b'_' { b'-' } else { *byte })
                    .collect();
                match &name[..] {
                    b"auth" if command == "hello" => hide(index + 1, 2),
                    b"auth2" => hide(index + 1, 2),
                    b"auth"
                    | b"requirepass"
                    | b"masterauth"
                    | b"masteruser"
                    | b"primaryauth"
                    | b"primaryuser"
                    | b"tls-key-file-pass"
                    | b"tls-client-key-file-pass" => hide(index + 1, 1),
                    _ => {}
                }
            }
        }
        _ => {}
    }
    shown
}
