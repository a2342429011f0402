//! Keeps URLs out of error messages, since one may hold a password.
//!
//! A URL can be given by mistake wherever a file's name or a value is expected, and the error then
//! quotes it. So all errors are cleaned here, on their way out. The values of options such as
//! `requirepass` need no cleaning, because nothing puts them into a message.

use std::cmp::Reverse;
use std::ffi::OsString;

/// What a message has in place of an argument.
pub const HIDDEN: &str = "(hidden)";

/// Replaces each of `args` that may hold a password, and each such part of one.
pub fn hide(mut message: String, args: &[OsString]) -> String {
    let mut secrets = Vec::new();
    for arg in args {
        let text = arg.to_string_lossy();
        let value = match text.strip_prefix("--") {
            Some(option) => option.split_once(['=', ' ']).map_or(option, |(_, value)| value),
            None => &text,
        };
        // Options that take a list quote only the item at fault.
        let items = value.split([',', ' ']).map(|item| item.trim_matches(['"', '\'']));
        for part in items.chain([value]).filter(|part| may_hold_password(part)) {
            secrets.extend([part.to_owned(), unquoted(format!("{part:?}"))]);
        }
        if may_hold_password(&text) {
            secrets.push(unquoted(format!("{arg:?}")));
        }
    }
    secrets.sort_by_key(|secret| Reverse(secret.len()));
    for secret in secrets {
        message = message.replace(&secret, HIDDEN);
    }
    message
}

/// Messages quote with `{:?}`, which escapes some characters.
fn unquoted(quoted: String) -> String {
    quoted[1..quoted.len() - 1].to_owned()
}

/// Errors may still name a bucket or an endpoint that has no login, and a path with an `@` in it.
fn may_hold_password(text: &str) -> bool {
    match (text.split_once("://"), text.split_once('@')) {
        (Some(("s3" | "http" | "https", rest)), _) => rest.contains(['@', '?']),
        (Some(_), _) => true,
        // `compare` also takes `password@host`, with no scheme. `+@read` is an ACL rule.
        (None, Some(("" | "+" | "-", _))) | (None, None) => false,
        (None, Some((login, _))) => login.contains(':') || !login.contains('/'),
    }
}
