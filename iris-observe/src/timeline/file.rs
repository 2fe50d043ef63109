//! The trace file, to which any number of processes append at once.
//!
//! The file is a header line, one line for each event, and a trailer with no newline after it. A writer replaces
//! whatever follows the last newline. So the file is complete JSON between writes, and each write repairs an earlier
//! one that was cut short.
//!
//! A process holds the [`WRITER`] lock for each write, and shares the [`MEMBER`] lock for as long as it lives. A
//! process that finds no other member is the first of a new job, and empties the file.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use iris_base::check_file_size;
use libc::{F_RDLCK, F_UNLCK, F_WRLCK};

use super::FORMAT_VERSION;
use super::lock::{MEMBER, WRITER};
use crate::log;

/// How a trace of any version starts.
const MAGIC: &str = r#"{"metadata":{"iris_trace_version":"#;
const TRAILER: &[u8] = b"]}";

pub(super) struct TraceFile {
    path: PathBuf,
    file: File,
}

impl TraceFile {
    /// Joins the job that writes to `path`. A file that holds anything but a trace is refused, and left unchanged.
    pub fn open(path: &Path) -> Result<Self, log::Error> {
        let unwritable = log::Error::unwritable("IRIS_TRACE", path);
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path);
        let trace = Self { path: path.into(), file: file.map_err(&unwritable)? };
        if !trace.file.metadata().map_err(&unwritable)?.is_file() {
            return Err(unwritable(io::Error::other("it is not a regular file")));
        }
        let is_trace = trace.exclusively(|file| {
            let mut start = Vec::new();
            file.take(MAGIC.len() as u64).read_to_end(&mut start)?;
            let is_trace = start.is_empty() || start == MAGIC.as_bytes();
            if is_trace && become_member(file)? {
                file.set_len(0)?;
            }
            Ok(is_trace)
        })?;
        if !is_trace {
            return Err(log::Error::NotATrace { path: path.into() });
        }
        trace.append(&[])?;
        Ok(trace)
    }

    /// Whether `path` still leads to this file.
    pub fn is_at(&self, path: &Path) -> bool {
        let identity = |metadata: fs::Metadata| (metadata.dev(), metadata.ino());
        fs::metadata(path)
            .is_ok_and(|there| self.file.metadata().is_ok_and(|own| identity(own) == identity(there)))
    }

    /// Appends events. Each is a comma, an object and a newline.
    pub fn append(&self, lines: &[u8]) -> Result<(), log::Error> {
        self.exclusively(|file| {
            let mut end = end_of_lines(file)?;
            if end == 0 {
                let header = header();
                check_file_size((header.len() + TRAILER.len()) as u64)?;
                file.write_all_at(header.as_bytes(), 0)?;
                end = header.len() as u64;
            }
            // Even the trailer may not fit, if a process with a higher limit wrote the last line.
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

    /// The lines that the file holds now.
    pub fn lines(&self) -> Result<impl Iterator<Item = Result<Vec<u8>, log::Error>>, log::Error> {
        let (mut file, unwritable) = (&self.file, log::Error::unwritable("IRIS_TRACE", &self.path));
        let length = file.rewind().and_then(|()| file.metadata()).map_err(&unwritable)?.len();
        let lines = BufReader::with_capacity(1 << 16, file.take(length)).split(b'\n');
        Ok(lines.map(move |line| line.map_err(&unwritable)))
    }

    /// Leaves the job, and returns whether this process was its last member.
    ///
    /// The last member keeps its lock, so that no new job empties the file while that member finishes it.
    pub fn leave(&self) -> Result<bool, log::Error> {
        self.exclusively(|file| {
            if become_member(file)? { Ok(true) } else { MEMBER.set(file, F_UNLCK).map(|_| false) }
        })
    }

    /// Runs `work` while no other process writes to the file.
    fn exclusively<T>(&self, work: impl FnOnce(&File) -> io::Result<T>) -> Result<T, log::Error> {
        let outcome = WRITER.set(&self.file, F_WRLCK).and_then(|_| work(&self.file));
        WRITER.set(&self.file, F_UNLCK).and(outcome).map_err(log::Error::unwritable("IRIS_TRACE", &self.path))
    }
}

/// Takes a share of the member lock, and returns whether no other process has one. It needs the writer lock.
fn become_member(file: &File) -> io::Result<bool> {
    let is_alone = MEMBER.set(file, F_WRLCK)?;
    MEMBER.set(file, F_RDLCK).map(|_| is_alone)
}

/// The header ends with an event, so that every other event can start with a comma.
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
