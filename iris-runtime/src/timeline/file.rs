//! The trace file, which any number of processes add to at once.
//!
//! It is a header line, one line for each event, and a trailer with no newline after it. A writer replaces whatever
//! follows the last newline, so the file is complete JSON between writes, and a write that was cut short is mended
//! by the next.
//!
//! Two locks, which Linux keeps apart, are taken on it: a `fcntl` lock for each write, and a shared `flock` for as
//! long as a process lives. The process that finds no `flock` is the first of its job, and empties the file.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{FlockOperation, fcntl_lock};

use super::FORMAT_VERSION;

const TRAILER: &[u8] = b"]}";

pub(super) struct TraceFile {
    pub path: PathBuf,
    file: File,
}

impl TraceFile {
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        if !file.metadata()?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        let trace = Self { path: path.into(), file };
        trace.exclusively(|file| {
            match file.try_lock() {
                Ok(()) => file.set_len(0)?,
                Err(TryLockError::WouldBlock) => {}
                Err(TryLockError::Error(error)) => return Err(error),
            }
            file.lock_shared()
        })?;
        trace.append(&[])?;
        Ok(trace)
    }

    /// Whether `path` still leads to this file.
    pub fn is_at(&self, path: &Path) -> bool {
        let identity = |metadata: fs::Metadata| (metadata.dev(), metadata.ino());
        fs::metadata(path)
            .is_ok_and(|there| self.file.metadata().is_ok_and(|own| identity(own) == identity(there)))
    }

    /// Adds events, each a comma, an object and a newline.
    pub fn append(&self, lines: &[u8]) -> io::Result<()> {
        self.exclusively(|file| {
            let mut end = end_of_lines(file)?;
            if end == 0 {
                let header = header();
                file.write_all_at(header.as_bytes(), 0)?;
                end = header.len() as u64;
            }
            let written = file.write_all_at(lines, end);
            // On a full disk the file keeps what it had.
            end += written.as_ref().map_or(0, |()| lines.len() as u64);
            file.write_all_at(TRAILER, end)?;
            file.set_len(end + TRAILER.len() as u64)?;
            written
        })
    }

    /// Reads what is there now.
    pub fn reader(&self) -> io::Result<impl BufRead> {
        let mut file = &self.file;
        file.rewind()?;
        Ok(BufReader::with_capacity(1 << 16, file.take(file.metadata()?.len())))
    }

    /// Stops counting as one of the job, and says whether this process was the last.
    pub fn leave(&self) -> io::Result<bool> {
        self.exclusively(|file| {
            file.unlock()?;
            let was_last = file.try_lock().is_ok();
            // The last one stays a member while it finishes the file, so that no newcomer empties it meanwhile.
            if was_last {
                file.lock_shared()?;
            }
            Ok(was_last)
        })
    }

    fn exclusively<T>(&self, work: impl FnOnce(&File) -> io::Result<T>) -> io::Result<T> {
        rustix::io::retry_on_intr(|| fcntl_lock(&self.file, FlockOperation::LockExclusive))?;
        let outcome = work(&self.file);
        fcntl_lock(&self.file, FlockOperation::Unlock)?;
        outcome
    }
}

/// It ends with an event, so that every other can start with a comma.
fn header() -> String {
    format!(
        "{{\"metadata\":{{\"iris_trace_version\":{FORMAT_VERSION}}},\"displayTimeUnit\":\"ns\",\"traceEvents\":[\
         {{\"ph\":\"M\",\"name\":\"iris\",\"pid\":1,\"tid\":1,\"args\":{{\"version\":\"{}\"}}}}\n",
        env!("CARGO_PKG_VERSION")
    )
}

/// The offset after the last newline.
fn end_of_lines(file: &File) -> io::Result<u64> {
    let mut end = file.metadata()?.len();
    let mut buffer = [0; 512];
    while end > 0 {
        let start = end.saturating_sub(buffer.len() as u64);
        let chunk = &mut buffer[..(end - start) as usize];
        file.read_exact_at(chunk, start)?;
        if let Some(newline) = chunk.iter().rposition(|&byte| byte == b'\n') {
            return Ok(start + newline as u64 + 1);
        }
        end = start;
    }
    Ok(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn events(path: &Path) -> Vec<serde_json::Value> {
        let trace: serde_json::Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
        trace["traceEvents"].as_array().unwrap()[1..].to_vec()
    }

    #[test]
    fn a_write_cut_short_at_any_byte_is_mended_by_the_next() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("trace.json");
        let trace = TraceFile::open(&path).unwrap();
        trace.append(format!(",1\n,\"{}\"\n", "x".repeat(600)).as_bytes()).unwrap();
        let whole = fs::read(&path).unwrap();
        for length in 0..whole.len() {
            fs::write(&path, &whole[..length]).unwrap();
            trace.append(b",2\n").unwrap();
            let kept = whole[..length].iter().filter(|&&byte| byte == b'\n').count().saturating_sub(1);
            assert_eq!(events(&path)[kept..], [2]);
        }
    }

    #[test]
    fn only_the_first_of_a_job_empties_the_file() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("trace.json");
        fs::write(&path, "an old\ntrace").unwrap();
        let first = TraceFile::open(&path).unwrap();
        first.append(b",1\n").unwrap();
        TraceFile::open(&path).unwrap().append(b",2\n").unwrap();
        assert_eq!(events(&path), [1, 2]);
    }
}
