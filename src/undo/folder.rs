//! The folder of undo files, which several proxies may share.
//!
//! A proxy writes only files that it has created, and holds a lock on the one that it is writing.
//! Any proxy removes a file that is unlocked and past its time.

use std::{
    fs::{self, DirBuilder, File, OpenOptions, Permissions},
    io::{self, Read, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use super::format::{FORMAT_VERSION, FileId, HEADER_BYTES, Header};

const EXTENSION: &str = "undo";

/// The undo files in a folder, oldest first.
pub fn files_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths = entries(folder)?;
    paths.retain(|path| is_undo_file(path));
    paths.sort();
    Ok(paths)
}

/// Creates the folder, or closes an existing one to other users.
pub fn prepare(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    if fs::metadata(folder)?.permissions().mode() & 0o077 == 0 {
        return Ok(());
    }
    let is_ours_alone = entries(folder)?.iter().all(|path| is_undo_file(path));
    if is_ours_alone && fs::set_permissions(folder, Permissions::from_mode(0o700)).is_ok() {
        return Ok(());
    }
    Err(io::Error::other(
        "other users can open this folder; give it mode 0700, or name a new folder inside it",
    ))
}

/// Creates a file with its header. The file stays locked until it is closed.
pub fn create_file(folder: &Path, keep: Duration) -> io::Result<(File, FileId)> {
    prepare(folder)?;
    let id = fastrand::u64(..).to_le_bytes();
    let time = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
    let time = time.replace(['-', ':'], "");
    let path = folder.join(format!("{time}-{}.{EXTENSION}", hex::encode(id)));
    let mut file = OpenOptions::new().append(true).create_new(true).mode(0o600).open(&path)?;
    let header = Header { version: FORMAT_VERSION, id, keep }.encode();
    file.lock()
        .and_then(|()| file.write_all(&header))
        .inspect_err(|_| _ = fs::remove_file(path))?;
    Ok((file, id))
}

/// The name repeats the id, so that a file with a damaged header can still be read.
pub fn id_in_name(path: &Path) -> Option<FileId> {
    let (_, digits) = path.file_stem()?.to_str()?.rsplit_once('-')?;
    hex::decode_to_array(digits).ok()
}

/// Removes the files whose last record is older than `keep`. Returns the size of the others.
pub fn remove_expired(folder: &Path, keep: Duration) -> io::Result<u64> {
    let mut size = 0;
    for path in files_in(folder)? {
        // Another proxy may have removed the file since it was listed.
        let Ok(metadata) = fs::metadata(&path) else { continue };
        let age = metadata.modified()?.elapsed().unwrap_or_default();
        if age <= keep || !is_released(&path, age) || fs::remove_file(&path).is_err() {
            size += metadata.len();
        }
    }
    Ok(size)
}

/// Whether the file's writer has closed it, and it is older than that writer's own `keep`.
fn is_released(path: &Path, age: Duration) -> bool {
    let Ok(mut file) = File::open(path) else { return false };
    let mut header = [0; HEADER_BYTES];
    let header = file.read_exact(&mut header).ok().and_then(|()| Header::decode(&header));
    file.try_lock_shared().is_ok() && header.is_none_or(|header| age > header.keep)
}

fn entries(folder: &Path) -> io::Result<Vec<PathBuf>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect()
}

fn is_undo_file(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == EXTENSION) && id_in_name(path).is_some()
}
