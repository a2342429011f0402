//! Keeps `dir` and the files in it private.
//!
//! The program creates every file for its owner alone. The few that other users' programs need, such
//! as the log and the Unix socket, get the permissions that the original umask allows.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use rustix::fs::Mode;
use rutile_kv_embedded::MARK_FILE;
pub use rutile_kv_embedded::{STORE_FOLDER as STORE, TEMP_PREFIX};

use crate::Config;

pub const MASTER_KEY: &str = "masterauth.key";
/// What Rutile keeps in `dir`, besides `dbfilename`.
pub const OWN_NAMES: [&str; 3] = [STORE, MARK_FILE, MASTER_KEY];
/// The permissions of the group and of all others.
const NOT_OWNER: u32 = 0o077;

static ORIGINAL_UMASK: OnceLock<u32> = OnceLock::new();

/// Makes all files that the process creates from now on private.
pub fn restrict_umask() {
    #[allow(clippy::useless_conversion, reason = "a mode has 16 bits on some systems")]
    ORIGINAL_UMASK.get_or_init(|| rustix::process::umask(Mode::RWXG | Mode::RWXO).bits().into());
}

/// What `mode` would have been without [`restrict_umask`], if that has been called.
pub fn shared_mode(mode: u32) -> Option<u32> {
    ORIGINAL_UMASK.get().map(|umask| mode & !umask)
}

/// Opens a file that other users may need to read, to append to it.
pub fn open_shared(path: &Path) -> io::Result<File> {
    match File::options().append(true).create_new(true).open(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            File::options().append(true).create(true).open(path)
        }
        created => {
            let file = created?;
            shared_mode(0o666)
                .map(|mode| file.set_permissions(Permissions::from_mode(mode)))
                .transpose()?;
            Ok(file)
        }
    }
}

/// Whether the log, the pid file or the Unix socket is in `dir`.
fn holds_shared_files(config: &Config) -> bool {
    let paths = [&config.process.log_file, &config.process.pid_file, &config.unix_socket];
    let mut paths = paths.into_iter().filter_map(|path| config.output_path(path));
    let absolute = |path: &Path| std::path::absolute(path).unwrap_or_default();
    paths.any(|path| absolute(&path).starts_with(absolute(&config.dir)))
}

/// Creates `dir` if a file that is opened before the store is to be in it.
pub fn prepare(config: &Config) -> io::Result<()> {
    if holds_shared_files(config) { create(config) } else { Ok(()) }
}

/// Creates `dir`, unless it exists.
pub fn create(config: &Config) -> io::Result<()> {
    if config.dir.is_dir() {
        return Ok(());
    }
    DirBuilder::new().recursive(true).mode(0o700).create(&config.dir)?;
    match holds_shared_files(config) {
        true => fs::set_permissions(
            &config.dir,
            Permissions::from_mode(shared_mode(0o755).unwrap_or(0o755)),
        ),
        false => Ok(()),
    }
}

/// The file that tells whether the snapshot at `path` is this server's last save.
pub fn receipt_path(path: &Path) -> PathBuf {
    path.with_file_name(format!(".{}.saved", path.file_name().unwrap_or_default().display()))
}

/// Where a snapshot at `path` is kept that is not to be overwritten.
pub fn kept_path(path: &Path, suffix: &str) -> PathBuf {
    path.with_added_extension(format!("kept-{suffix}"))
}

/// For the one server that has opened the embedded store. It removes what a kill has left, and
/// closes Rutile's files to other users. It closes `dir` too, unless others have a use for it.
pub fn tidy(config: &Config) -> io::Result<()> {
    let mut is_ours_alone = !holds_shared_files(config);
    let snapshot = Path::new(&config.snapshots.file_name);
    let (receipt, kept_prefix) = (receipt_path(snapshot), kept_path(snapshot, ""));
    for entry in fs::read_dir(&config.dir)? {
        let entry = entry?;
        let (name, path) = (entry.file_name(), entry.path());
        if name.as_encoded_bytes().starts_with(TEMP_PREFIX.as_bytes()) {
            if entry.file_type()?.is_dir() {
                fs::remove_dir_all(path)
            } else {
                fs::remove_file(path)
            }?;
        } else if OWN_NAMES.iter().any(|own| name == *own) || name == *receipt {
            close_all(&path)?;
        } else if name != *snapshot
            && !name.as_encoded_bytes().starts_with(kept_prefix.as_os_str().as_encoded_bytes())
        {
            is_ours_alone = false;
        }
    }
    if is_ours_alone { close(&config.dir) } else { Ok(()) }
}

fn close(path: &Path) -> io::Result<()> {
    match fs::metadata(path)?.permissions().mode() {
        mode if mode & NOT_OWNER == 0 => Ok(()),
        mode => fs::set_permissions(path, Permissions::from_mode(mode & !NOT_OWNER)),
    }
}

fn close_all(path: &Path) -> io::Result<()> {
    let closed = close(path).and_then(|()| match path.is_dir() {
        true => fs::read_dir(path)?.try_for_each(|entry| close_all(&entry?.path())),
        false => Ok(()),
    });
    // The store is running, and may have deleted a file meanwhile.
    closed.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// Gives a finished file its name, so that a power cut leaves either the old file or all of the new.
pub fn persist(file: tempfile::NamedTempFile, path: &Path) -> io::Result<()> {
    file.as_file().sync_all()?;
    file.persist(path)?;
    File::open(std::path::absolute(path)?.parent().unwrap_or(path))?.sync_all()
}
