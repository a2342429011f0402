//! Keeps the master's password out of the store, while any front end can go on replicating.
//!
//! The replication state holds the password sealed with ChaCha20-Poly1305. The key is in memory,
//! and in a private file in `dir` until the cut-over. Front ends get it from each other over their
//! peer connections. Once the file is gone, the old versions of the record that remain in the store
//! cannot be read.

use std::fs;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::Mutex;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use rutile_data::replication::Password;

use crate::cluster::requests::{self, IfDisconnected};
use crate::folder;
use crate::state::State;

type Key = [u8; 32];

#[derive(Default)]
pub struct Keyring {
    key: Mutex<Option<Key>>,
    /// The file is there, or writing it has been tried.
    is_filed: AtomicBool,
}

fn cipher(key: &Key) -> Option<LessSafeKey> {
    UnboundKey::new(&CHACHA20_POLY1305, key).ok().map(LessSafeKey::new)
}

fn seal(key: &Key, password: &str) -> Option<Vec<u8>> {
    let (nonce, mut text) = (rand::random::<[u8; NONCE_LEN]>(), password.as_bytes().to_vec());
    let sealed = cipher(key)?.seal_in_place_append_tag(
        Nonce::assume_unique_for_key(nonce),
        Aad::empty(),
        &mut text,
    );
    sealed.ok().map(|()| [&nonce[..], &text].concat())
}

fn open(key: &Key, sealed: &[u8]) -> Option<String> {
    let (nonce, text) = sealed.split_first_chunk()?;
    let mut text = text.to_vec();
    let clear =
        cipher(key)?.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::empty(), &mut text);
    String::from_utf8(clear.ok()?.to_vec()).ok()
}

impl Keyring {
    /// Reads the file that an earlier run has left, if there is one.
    pub fn load(&self, state: &State) {
        let Ok(bytes) = fs::read(state.config.read().dir.join(folder::MASTER_KEY)) else { return };
        *self.key.lock() = bytes.try_into().ok();
        self.is_filed.store(true, SeqCst);
    }

    /// Empty if there is none.
    pub fn key(&self) -> Vec<u8> {
        self.key.lock().map(Vec::from).unwrap_or_default()
    }

    pub fn open(&self, sealed: &[u8]) -> Option<String> {
        open(&(*self.key.lock())?, sealed)
    }

    pub fn seal(&self, state: &State, password: &str) -> io::Result<Password> {
        if password.is_empty() {
            return Ok(Password::None);
        }
        let key = *self.key.lock().get_or_insert_with(rand::random);
        self.file(state, &key);
        seal(&key, password).map(Password::Sealed).ok_or(io::ErrorKind::InvalidInput.into())
    }

    /// Gets the key to the stored password, or removes the key's file if no password is stored.
    pub async fn refresh(&self, state: &State, password: Option<&Password>) {
        let Some(Password::Sealed(sealed)) = password else {
            if self.is_filed.swap(false, SeqCst) {
                // If this races with a REPLICAOF, the next call writes the file again.
                let _ = fs::remove_file(state.config.read().dir.join(folder::MASTER_KEY));
            }
            return;
        };
        if self.open(sealed).is_none() {
            let request = vec![requests::SEND_MASTER_KEY];
            let answers = requests::ask_all(state, request, IfDisconnected::Skip).await;
            let mut keys =
                answers.into_iter().filter_map(|answer| Key::try_from(&answer?[..]).ok());
            let Some(key) = keys.find(|key| open(key, sealed).is_some()) else { return };
            *self.key.lock() = Some(key);
            self.is_filed.store(false, SeqCst);
        }
        let key = *self.key.lock();
        key.inspect(|key| self.file(state, key));
    }

    /// A front end may have no folder that it can write to, and follows all the same.
    fn file(&self, state: &State, key: &Key) {
        if self.is_filed.swap(true, SeqCst) {
            return;
        }
        let config = state.config.read().clone();
        let write = || {
            folder::create(&config)?;
            let mut file =
                tempfile::Builder::new().prefix(folder::TEMP_PREFIX).tempfile_in(&config.dir)?;
            file.write_all(key)?;
            folder::persist(file, &config.dir.join(folder::MASTER_KEY))
        };
        if let Err(error) = write() {
            tracing::warn!(
                "after a restart this server will need `masterauth`, as {:?} cannot be written to: {error}",
                config.dir
            );
        }
    }
}
