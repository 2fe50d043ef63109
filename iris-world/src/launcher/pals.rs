//! The size of a job that HPE's PALS started.

use std::fs::File;
use std::io::{self, Read};

use super::{JobSize, pmix, variable};

/// Where the header of the application's information file has these 32-bit numbers. Versions 1 and 5 agree.
const RANKS_OFFSET: usize = 80;
const HOSTS_OFFSET: usize = 104;

/// Reads the file that PALS writes on each host. If a container hides that file, asks PALS's PMIx server.
pub(super) fn job_size() -> Result<JobSize, String> {
    let from_file = variable("PALS_APINFO").ok_or("PALS_APINFO is not set".into()).and_then(|path| {
        read_header(&path).map_err(|error| format!("cannot read PALS_APINFO, {path}: {error}"))
    });
    from_file.or_else(|first| pmix::job_size().map_err(|second| format!("{first}, and {second}")))
}

fn read_header(path: &str) -> io::Result<JobSize> {
    let mut header = [0; HOSTS_OFFSET + 4];
    File::open(path)?.read_exact(&mut header)?;
    let number = |offset: usize| u32::from_ne_bytes(header.as_chunks().0[offset / 4]) as usize;
    Ok(JobSize { ranks: number(RANKS_OFFSET), local_ranks: None, hosts: Some(number(HOSTS_OFFSET)) })
}
