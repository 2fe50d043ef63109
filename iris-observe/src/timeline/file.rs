//! The trace file, which any number of processes add to at once.
//!
//! It is a header line, one line for each event, and a trailer with no newline after it. A writer replaces whatever
//! follows the last newline, so the file is complete JSON between writes, and a write that was cut short is mended
//! by the next.
//!
//! A process [locks](super::lock) it for each write, and is a member of its job for as long as it lives. The process
//! that finds no other member is the first of its job, and empties the file.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use iris_base::check_file_size;

use super::{FORMAT_VERSION, lock};
use crate::log;

/// How a trace of any version starts.
const MAGIC: &str = r#"{"metadata":{"iris_trace_version":"#;
const TRAILER: &[u8] = b"]}";

pub(super) struct TraceFile {
    pub path: PathBuf,
    file: File,
}

impl TraceFile {
    /// Refuses a file that holds anything but a trace, and leaves it as it is.
    pub fn open(path: &Path) -> Result<Self, log::Error> {
        let unwritable = log::Error::unwritable("IRIS_TRACE", path);
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path);
        let trace = Self { path: path.into(), file: file.map_err(&unwritable)? };
        if !trace.join().map_err(&unwritable)? {
            return Err(log::Error::NotATrace { path: path.into() });
        }
        trace.append(&[]).map_err(&unwritable)?;
        Ok(trace)
    }

    /// Starts counting as one of the job. It gives false, and does nothing, if the file is neither empty nor a trace.
    fn join(&self) -> io::Result<bool> {
        if !self.file.metadata()?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        self.exclusively(|file| {
            let mut start = Vec::new();
            file.take(MAGIC.len() as u64).read_to_end(&mut start)?;
            let may_write = start.is_empty() || start == MAGIC.as_bytes();
            if may_write && lock::join(file)? {
                file.set_len(0)?;
            }
            Ok(may_write)
        })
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
                check_file_size((header.len() + TRAILER.len()) as u64)?;
                file.write_all_at(header.as_bytes(), 0)?;
                end = header.len() as u64;
            }
            // Another process, with a higher limit, may have written the last line.
            check_file_size(end + TRAILER.len() as u64)?;
            let written = check_file_size(end + (lines.len() + TRAILER.len()) as u64)
                .and_then(|()| file.write_all_at(lines, end));
            // On a full disk, or at the limit, the file keeps what it had.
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
            // The last one stays a member while it finishes the file, so that no newcomer empties it meanwhile.
            let was_last = lock::join(file)?;
            if !was_last {
                lock::leave(file)?;
            }
            Ok(was_last)
        })
    }

    fn exclusively<T>(&self, work: impl FnOnce(&File) -> io::Result<T>) -> io::Result<T> {
        lock::as_only_writer(&self.file, || work(&self.file))
    }
}

/// It ends with an event, so that every other can start with a comma.
fn header() -> String {
    format!(
        "{MAGIC}{FORMAT_VERSION}}},\"displayTimeUnit\":\"ns\",\"traceEvents\":[\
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
        TraceFile::open(&path).unwrap().append(b",0\n").unwrap();
        let first = TraceFile::open(&path).unwrap();
        first.append(b",1\n").unwrap();
        TraceFile::open(&path).unwrap().append(b",2\n").unwrap();
        assert_eq!(events(&path), [1, 2]);
    }

    #[test]
    fn only_the_last_to_leave_is_told_so_and_a_newcomer_keeps_its_events() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let [first, second] = [(); 2].map(|()| TraceFile::open(file.path()).unwrap());
        first.append(b",1\n").unwrap();
        assert!(!first.leave().unwrap());
        assert!(second.leave().unwrap());
        TraceFile::open(file.path()).unwrap();
        assert_eq!(events(file.path()), [1]);
    }

    /// On NFS a `flock` is an `fcntl` lock of the whole file, which would keep every other member from writing.
    #[test]
    fn a_member_holds_no_flock() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let _member = TraceFile::open(file.path()).unwrap();
        file.as_file().try_lock().unwrap();
    }
}
