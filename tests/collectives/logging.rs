//! A call logs its choice of algorithm.

use std::env;
use std::process::Command;

#[test]
fn the_choice_is_logged() {
    // Log levels apply to a whole process, so run one test in a new process.
    let mut test = Command::new(env::current_exe().unwrap());
    test.args(["--exact", "groups::two_of_three_ranks_and_then_all::cpu_ranks_3"]);
    // Ranks that are processes would log to the test harness, which captures the output.
    test.env("IRIS_TEST_RUN_AS", "threads");
    let output = test.env("IRIS_DEVICE", "cpu").env("IRIS_LOGS", "+collective").output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(log.contains("replica_groups={{0,2}}, in_place=false, algorithm=TwoShot)"), "{log}");
    for choice in ["12 bytes: OneShot, through the workspace", "5988 bytes: TwoShot, direct"] {
        assert!(log.lines().any(|line| line.contains("DEBUG") && line.ends_with(choice)), "{log}");
    }
}
