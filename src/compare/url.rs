//! The URL of a server: `redis://[[user]:password@]host[:port][/database]`, or `rediss://` for TLS.

use anyhow::{Context, Result, ensure};
use hyper::Uri;
use percent_encoding::percent_decode_str;

use crate::transfer::peer::Address;

const DEFAULT_PORT: u16 = 6379;
/// As for `redis-cli`, this holds the password where a URL has none. Unlike a URL, other users of the
/// machine cannot see it.
const PASSWORD_VARIABLE: &str = "REDISCLI_AUTH";

pub struct Url {
    pub address: Address,
    pub uses_tls: bool,
    /// AUTH's arguments, if it is to be sent.
    pub credentials: Vec<Vec<u8>>,
    /// Without a colon, the login may be a user's name or, as for `redis-cli`, a password.
    has_password: bool,
    pub db: Option<u32>,
}

impl Url {
    /// Its error does not repeat the text, which may hold a password.
    pub fn parse(text: &str) -> Result<Self> {
        let mut url = Self::from_text(text).context(
            "a URL must look like redis://[[user]:password@]host[:port][/database], or start with rediss:// for TLS",
        )?;
        let password = std::env::var_os(PASSWORD_VARIABLE).filter(|it| !it.is_empty());
        if let Some(password) = password.filter(|_| !url.has_password) {
            url.credentials.truncate(1);
            url.credentials.push(password.into_encoded_bytes());
        }
        ensure!(!url.address.0.is_empty(), "a URL has no host");
        Ok(url)
    }

    fn from_text(text: &str) -> Option<Self> {
        let uri: Uri = text.parse().ok()?;
        let uses_tls = match uri.scheme_str() {
            None | Some("redis" | "valkey") => false,
            Some("rediss" | "valkeys") => true,
            Some(_) => return None,
        };
        let authority = uri.authority().filter(|_| uri.query().is_none())?;
        let (login, place) =
            authority.as_str().rsplit_once('@').unwrap_or(("", authority.as_str()));
        let port = match place.strip_prefix(authority.host())? {
            "" => DEFAULT_PORT,
            rest => rest.strip_prefix(':')?.parse().ok()?,
        };
        let (credentials, has_password) = match login.split_once(':') {
            Some(("", "")) => (vec![], false),
            Some(("", password)) => (vec![password], true),
            Some((user, password)) => (vec![user, password], !password.is_empty()),
            None => (Vec::from_iter(Some(login).filter(|it| !it.is_empty())), false),
        };
        Some(Self {
            address: (authority.host().trim_matches(['[', ']']).into(), port),
            uses_tls,
            credentials: credentials
                .into_iter()
                .map(|it| percent_decode_str(it).collect())
                .collect(),
            has_password,
            db: match uri.path().trim_start_matches('/') {
                "" => None,
                number => Some(number.parse().ok()?),
            },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_part_of_a_url_is_read() {
        let url = Url::from_text("rediss://ann:p%40ss@[::1]:7000/3").unwrap();
        assert_eq!((url.address, url.uses_tls, url.db), (("::1".into(), 7000), true, Some(3)));
        assert_eq!(url.credentials, [&b"ann"[..], b"p@ss"]);
        let url = Url::from_text("redis://:secret@host").unwrap();
        assert_eq!((url.address.1, url.db, url.credentials.len()), (DEFAULT_PORT, None, 1));
        for bad in ["http://host", "redis://host:70000", "redis://host/x", "redis://host?a=b", ""] {
            assert!(Url::from_text(bad).is_none(), "{bad}");
        }
    }
}
