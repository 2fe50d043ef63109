//! How processes meet.

use std::fs;
use std::os::fd::OwnedFd;

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketType};
use rustix::process::{Resource, Rlimit, Signal, setrlimit};

use crate::support::{Running, assert_mentions, eventually, greet, job_name, program, say, settings};

/// The descriptors that a process has open, as their links read.
fn open_files(process: impl std::fmt::Display) -> Vec<String> {
    let entries = fs::read_dir(format!("/proc/{process}/fd")).unwrap().flatten();
    entries.flat_map(|entry| fs::read_link(entry.path())).map(|link| link.display().to_string()).collect()
}

/// The abstract address at which this test's own rank 0 listens, and how many connections it has there.
fn listener(rank_zero: &Running) -> Option<(String, usize)> {
    let files = open_files(rank_zero.id());
    let sockets = fs::read_to_string("/proc/net/unix").unwrap();
    let names: Vec<_> = (sockets.lines())
        .filter_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [.., inode, name] if files.contains(&format!("socket:[{inode}]")) => name.strip_prefix('@'),
            _ => None,
        })
        .collect();
    Some((names.first()?.to_string(), names.len() - 1))
}

/// Waits for it. `/proc/net/unix` is no snapshot, so a second look could miss it.
fn socket_of(rank_zero: &Running) -> String {
    let mut found = None;
    eventually("rank 0 has its socket", || {
        found = listener(rank_zero);
        found.is_some()
    });
    found.unwrap().0
}

fn connect(name: &str) -> OwnedFd {
    let socket =
        net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, net::SocketFlags::CLOEXEC, None)
            .unwrap();
    let address = SocketAddrUnix::new_abstract_name(name.as_bytes()).unwrap();
    eventually("rank 0 listens", || net::connect(&socket, &address).is_ok());
    socket
}

#[test]
fn with_no_launcher_the_world_has_one_rank() {
    Running::start(&mut program(greet).under(&[])).expect(0, &["rank 0 of [0]"]);
}

#[test]
fn stray_connections_neither_stop_the_start_nor_get_an_answer() {
    let program = program(greet);
    let first = Running::start(&mut program.rank(0, 2));
    let name = socket_of(&first);

    drop(connect(&name));
    let mut strays: Vec<_> = (0..300).map(|_| connect(&name)).collect();
    for message in [&[][..], b"GET / HTTP/1.1\r\n\r\n", &[0; 64], &[0xff; 20_000]] {
        strays.push(connect(&name));
        net::send(strays.last().unwrap(), message, SendFlags::NOSIGNAL).unwrap();
    }
    Running::start(&mut program.rank(1, 2)).expect(0, &["rank 1 of [0, 1]"]);
    first.expect(0, &["rank 0 of [0, 1]"]);
    for stray in strays {
        assert!(net::recv(stray, &mut [0; 64], RecvFlags::DONTWAIT).map_or(true, |(length, _)| length == 0));
    }
}

#[test]
#[ignore = "needs root, to be a second user; run on request"]
fn another_user_is_turned_away_before_it_can_speak() {
    let program = program(greet);
    let first = Running::start(&mut program.rank(0, 2));
    let name = socket_of(&first);

    let own = connect(&name);
    let as_nobody = std::thread::spawn(move || {
        rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(65534)).unwrap();
        connect(&name)
    });
    let foreign = as_nobody.join().unwrap();
    let is_closed = |socket| net::recv(socket, &mut [0; 64], RecvFlags::DONTWAIT) == Ok((0, 0));
    eventually("rank 0 has hung up on the other user", || is_closed(&foreign));
    assert!(!is_closed(&own));
    Running::start(&mut program.rank(1, 2)).expect(0, &["rank 1 of [0, 1]"]);
}

#[test]
fn two_jobs_of_one_user_stay_apart() {
    let program = program(|| {
        let ctx = iris::init_with(settings())?;
        let job = std::env::var("IRIS_JOB").unwrap();
        assert_eq!(ctx.all_gather(job.clone())?, [job.clone(), job]);
        Ok(())
    });
    let start =
        |(job, rank)| Running::start(program.rank(rank, 2).env("IRIS_JOB", format!("{} {job}", job_name())));
    for rank in [("a", 0), ("b", 1), ("b", 0), ("a", 1)].map(start) {
        rank.expect(0, &[]);
    }
}

#[test]
fn thirty_worlds_in_turn_leave_nothing_open() {
    let program = program(|| {
        let mut first = None;
        for round in 0..30_u32 {
            let ctx = iris::init_with(settings())?;
            assert_eq!(ctx.full(2, round)?.to_vec()?, [round; 2]);
            assert_eq!(ctx.all_gather(round)?, [round; 3]);
            drop(ctx);
            let heaps = fs::read_to_string("/proc/self/maps").unwrap().matches("memfd:iris").count();
            let now = (open_files("self").len(), heaps);
            assert_eq!(*first.get_or_insert(now), now);
        }
        Ok(())
    });
    Running::start(&mut program.under_iris_run(3)).expect(0, &[]);
}

#[test]
fn a_job_has_no_file_that_could_outlive_it() {
    let program = program(|| {
        let ctx = iris::init_with(settings().with_heap_size(256 << 20))?;
        let _all = ctx.empty::<u8>(256 << 20)?;
        let held = open_files("self").join("\n") + &fs::read_to_string("/proc/self/maps").unwrap();
        assert!(!held.contains("/dev/shm/") || ctx.device().is_gpu(), "{held}");
        assert_eq!(fs::read_dir(std::env::temp_dir()).unwrap().count(), 0);
        ctx.barrier()
    });
    let temporary = tempfile::tempdir().unwrap();
    Running::start(program.under_iris_run(2).env("TMPDIR", temporary.path())).expect(0, &[]);
}

#[test]
fn a_rank_that_never_starts_is_named() {
    let program = program(greet);
    for absent in [0, 2] {
        let start = |rank| Running::start(program.rank(rank, 3).env("IRIS_TIMEOUT", "3s"));
        let ranks: Vec<_> = (0..3).filter(|&rank| rank != absent).map(start).collect();
        for rank in ranks {
            rank.expect(1, &[&format!("rank {absent} did not reach init() within 3s")]);
        }
    }
}

#[test]
fn a_rank_that_dies_during_the_start_is_named() {
    let program = program(greet);
    for victim in [0, 1] {
        let mut ranks: Vec<_> = (0..2).map(|rank| Running::start(&mut program.rank(rank, 3))).collect();
        // Once it has connected, rank 1 sleeps only after it has said who it is.
        eventually("rank 1 has come", || {
            listener(&ranks[0]).is_some_and(|(_, connections)| connections == 1)
                && ranks.iter().all(is_asleep)
        });
        ranks.remove(victim).signal(Signal::KILL);
        ranks.remove(0).expect(1, &[&format!("rank {victim} died")]);
    }
}

#[test]
fn a_rank_that_comes_just_after_the_start_has_failed_is_told_why() {
    let program = program(|| {
        if std::env::var("IRIS_RANK").unwrap() == "2" {
            say("loaded");
            std::io::stdin().read_line(&mut String::new()).unwrap();
        }
        greet()
    });
    let (held, release) = std::io::pipe().unwrap();
    let mut late = Running::start(program.rank(2, 4).stdin(held));
    let [host, victim, early] = [0, 1, 3].map(|rank| Running::start(&mut program.rank(rank, 4)));
    late.read_after("loaded");
    eventually("ranks 1 and 3 have come", || {
        listener(&host).is_some_and(|(_, connections)| connections == 2)
            && [&host, &victim, &early].into_iter().all(is_asleep)
    });
    victim.signal(Signal::KILL);
    // Rank 0 has let go of those that had come, so the start has failed.
    eventually("rank 0 has given up", || listener(&host).is_none_or(|(_, connections)| connections == 0));
    drop(release);
    for rank in [late, early, host] {
        rank.expect(1, &["error: rank 1 died"]);
    }
}

fn is_asleep(process: &Running) -> bool {
    let mut threads = fs::read_dir(format!("/proc/{}/task", process.id())).unwrap().flatten();
    threads.all(|thread| fs::read_to_string(thread.path().join("status")).unwrap().contains("State:\tS"))
}

#[test]
fn processes_that_contradict_each_other_are_refused() {
    let program = program(greet);
    let check = |places: &[(usize, usize)], message: &str| {
        let ranks: Vec<_> =
            places.iter().map(|&(rank, size)| Running::start(&mut program.rank(rank, size))).collect();
        ranks.into_iter().for_each(|rank| drop(rank.expect(1, &[message])));
    };
    check(&[(0, 2), (1, 3)], "rank 0 is in a world of 2, but rank 1 in one of 3");
    check(&[(0, 3), (1, 3), (1, 3)], "two processes are both rank 1");
}

#[test]
fn ranks_that_want_different_heaps_are_refused() {
    let program = program(|| iris::init().map(drop));
    let start = |(rank, size)| Running::start(program.rank(rank, 2).env("IRIS_HEAP_SIZE", size));
    for rank in [(0, "1M"), (1, "2M")].map(start) {
        rank.expect(1, &["rank 0 has", "IRIS_HEAP_SIZE=1048576, but rank 1 has", "IRIS_HEAP_SIZE=2097152"]);
    }
}

#[test]
fn a_rank_whose_heap_cannot_be_made_is_named() {
    let program = program(|| {
        if std::env::var("IRIS_RANK").unwrap() == "1" {
            setrlimit(Resource::As, Rlimit { current: Some(1 << 30), maximum: Some(1 << 30) }).unwrap();
        }
        let (device, allocator) = (Some(iris::DeviceKind::Cpu), iris::Allocator::Vmem);
        iris::init_with(settings().with_heap_size(2 << 30).with_device(device).with_allocator(allocator))
            .map(drop)
    });
    let [first, second, third] = [0, 1, 2].map(|rank| Running::start(&mut program.rank(rank, 3)));
    second.expect(1, &["2.0 GiB", "IRIS_HEAP_SIZE"]);
    for peer in [first, third] {
        peer.expect(1, &["rank 1 failed", "2.0 GiB"]);
    }
}

#[test]
fn a_limit_on_file_size_is_named_and_a_heap_within_it_starts() {
    let program = program(|| {
        let limit = Some(std::env::var("LIMIT").unwrap().parse::<u64>().unwrap() << 10);
        setrlimit(Resource::Fsize, Rlimit { current: limit, maximum: limit }).unwrap();
        let ctx = iris::init_with(settings().with_heap_size(1 << 30).with_device(iris::DeviceKind::Cpu))?;
        ctx.empty::<u8>(1 << 20)?;
        say("started");
        ctx.empty::<u8>(1000 << 20).map(drop)
    });
    let start = |limit, allocator| {
        Running::start(program.under_iris_run(2).env("LIMIT", limit).env("IRIS_ALLOCATOR", allocator))
    };
    start("1000000", "fixed").expect(1, &["`ulimit -f` allows only 1000000 KiB", "IRIS_HEAP_SIZE"]);
    start("1000000", "vmem").expect(1, &["started", "cannot grow", "`ulimit -f` allows only 1000000 KiB"]);
    start("100", "vmem").expect(1, &["the ranks' shared memory", "`ulimit -f` allows only 100 KiB"]);
    start("2000000", "fixed").expect(0, &["started"]);
}

/// Rank 0 may use every core, and rank 1 is bound to one of them.
#[test]
fn a_rank_shares_only_the_cores_that_its_peers_may_use() {
    use iris::kernel::Queue;
    use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

    let program = program(|| {
        let (allowed, mut first) = (sched_getaffinity(None).unwrap(), CpuSet::new());
        first.set((0..).find(|&core| allowed.is_set(core)).unwrap());
        if std::env::var("IRIS_RANK").unwrap() == "1" {
            sched_setaffinity(None, &first).unwrap();
        }
        let usable = std::thread::available_parallelism().unwrap().get();
        let ctx = iris::init_with(settings().with_device(iris::DeviceKind::Cpu).with_threads(None))?;
        let cores = allowed.count() as usize;
        // Rank 0 loses half a core.
        let expected = if ctx.rank().index() == 0 { usable * (2 * cores - 1) / (2 * cores) } else { 1 };
        assert_eq!(ctx.threads(), expected.max(1));
        ctx.barrier()
    });
    Running::start(&mut program.under_iris_run(2)).expect(0, &[]);
}

#[test]
fn a_rank_logs_its_lifecycle_at_info_and_its_descriptors_at_debug() {
    let program = program(|| {
        let ctx = iris::init()?;
        drop(ctx.zeros::<f32>(16)?);
        say(ctx.rank());
        ctx.barrier()
    });
    let lines = |level: &str| {
        let mut job = program.under_iris_run(3);
        let output =
            Running::start(job.env("IRIS_LOG_LEVEL", level).env("IRIS_HEAP_SIZE", "4M")).expect(0, &[]);
        output.lines().filter(|line| line.contains("[Iris] [2/3]")).map(String::from).collect::<Vec<_>>()
    };
    let info = lines("info");
    assert_eq!(info.len(), 5, "{info:#?}");
    assert_mentions(info.join("\n"), &["iris run", "[heap] mapped 2 peers, 4.0 MiB each", "left"]);
    let parts = [
        "sent rank 0 the heap of rank 2",
        "received the heap of rank 1",
        "zeros",
        "dropped 64 bytes",
        "barrier",
    ];
    assert_mentions(lines("debug").join("\n"), &parts);
}
