//! The `iris` command, built with the feature.

use std::process::Command;

use serde_json::Value;

use crate::job::run_command;
use crate::support::{assert_mentions, iris_command};

#[test]
fn info_names_the_library() {
    let output = Command::new(iris_command()).arg("info").output().unwrap();
    assert_mentions(String::from_utf8_lossy(&output.stdout), &["feature mpi    on, Open MPI v"]);
}

#[test]
fn bench_joins_a_world_of_several_hosts() {
    for (layout, arguments) in
        [("3+1 --by-node", "copy --sizes 4K"), ("2+2", "matmul_all_reduce --shape 8x8x8")]
    {
        let iris = iris_command();
        let ended = run_command(layout, [&iris, "bench", "--json"].into_iter().chain(arguments.split(' ')));
        let row: Value = serde_json::from_str(&ended.succeeds(&[]).stdout).unwrap();
        assert_eq!([&row["ranks"], &row["wrong"]], [4, 0], "{arguments}");
    }
}
