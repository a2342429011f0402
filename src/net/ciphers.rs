//! Chooses among rustls's cipher suites by lists in OpenSSL's notation.

use tokio_rustls::rustls::SupportedCipherSuite;
use tokio_rustls::rustls::crypto::ring::cipher_suite as suite;

type Chosen = Result<Vec<SupportedCipherSuite>, String>;

/// The words that stand for all of the suites below.
const COMMON: &str = "ALL DEFAULT HIGH TLSv1.2 AEAD ECDHE EECDH ECDH kECDHE kEECDH";

/// Each suite of TLS 1.2, with OpenSSL's name for it and the further words that stand for it.
fn version_1_2() -> [(SupportedCipherSuite, &'static str); 6] {
    [
        (
            suite::TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384,
            "ECDHE-ECDSA-AES256-GCM-SHA384 ECDSA aECDSA AES AES256 AESGCM",
        ),
        (
            suite::TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384,
            "ECDHE-RSA-AES256-GCM-SHA384 aRSA AES AES256 AESGCM",
        ),
        (
            suite::TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256,
            "ECDHE-ECDSA-CHACHA20-POLY1305 ECDSA aECDSA CHACHA20",
        ),
        (
            suite::TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256,
            "ECDHE-RSA-CHACHA20-POLY1305 aRSA CHACHA20",
        ),
        (
            suite::TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256,
            "ECDHE-ECDSA-AES128-GCM-SHA256 ECDSA aECDSA AES AES128 AESGCM",
        ),
        (
            suite::TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256,
            "ECDHE-RSA-AES128-GCM-SHA256 aRSA AES AES128 AESGCM",
        ),
    ]
}

/// A term adds the suites that have all of its words. After `-` it removes them, after `!` it does
/// so for good, and after `+` it moves them to the end. As in OpenSSL, an unknown word matches none.
pub fn for_version_1_2(list: &str) -> Chosen {
    let (mut chosen, mut banned) = (Vec::new(), Vec::new());
    for term in if list.is_empty() { "ALL" } else { list }.split([':', ',', ' ']) {
        let words = term.trim_start_matches(['!', '-', '+']).split('+');
        let has =
            |names: &str, word| names.split(' ').chain(COMMON.split(' ')).any(|own| own == word);
        let named = version_1_2()
            .into_iter()
            .filter(|(_, names)| words.clone().all(|word| has(names, word)));
        for (suite, _) in named {
            let is_chosen = chosen.contains(&suite);
            if term.starts_with(['!', '-', '+']) {
                chosen.retain(|own| *own != suite);
            }
            match term.as_bytes().first() {
                Some(b'!') => banned.push(suite),
                Some(b'+') if is_chosen => chosen.push(suite),
                Some(b'-' | b'+') => {}
                _ if is_chosen || banned.contains(&suite) => {}
                _ => chosen.push(suite),
            }
        }
    }
    let names = version_1_2().map(|(_, names)| names.split(' ').next().unwrap_or_default());
    some_of(chosen, &names)
}

pub fn for_version_1_3(list: &str) -> Chosen {
    let all = [
        (suite::TLS13_AES_256_GCM_SHA384, "TLS_AES_256_GCM_SHA384"),
        (suite::TLS13_CHACHA20_POLY1305_SHA256, "TLS_CHACHA20_POLY1305_SHA256"),
        (suite::TLS13_AES_128_GCM_SHA256, "TLS_AES_128_GCM_SHA256"),
    ];
    let named =
        list.split(':').flat_map(|word| all.into_iter().find(|(_, name)| *name == word.trim()));
    let chosen: Vec<_> = if list.is_empty() { all.into() } else { named.collect() };
    some_of(chosen.into_iter().map(|(suite, _)| suite).collect(), &all.map(|(_, name)| name))
}

fn some_of(chosen: Vec<SupportedCipherSuite>, names: &[&str]) -> Chosen {
    match chosen.is_empty() {
        true => Err(format!("it allows none of {}", names.join(", "))),
        false => Ok(chosen),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_mean_what_they_do_to_openssl() {
        let all = version_1_2().map(|(suite, _)| suite);
        for (list, expected) in [
            ("DEFAULT:!MEDIUM", &[0, 1, 2, 3, 4, 5][..]),
            ("HIGH:!aNULL:!AES128:!ECDSA:AES128:@STRENGTH", &[1, 3]),
            ("ECDHE-RSA-AES128-GCM-SHA256:RC4-SHA:ECDHE+AES256", &[5, 0, 1]),
            ("aRSA:+AES256:-CHACHA20", &[5, 1]),
        ] {
            let expected: Vec<_> = expected.iter().map(|index| all[*index]).collect();
            assert_eq!(for_version_1_2(list).unwrap(), expected, "{list}");
        }
        assert!(for_version_1_2("RSA:DHE-RSA-AES256-SHA").is_err());
        assert!(for_version_1_3("TLS_AES_128_CCM_SHA256").is_err());
    }
}
