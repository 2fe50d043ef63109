//! Each mistake in a kernel gives one compile error, at the user's span. `TRYBUILD=overwrite` rewrites the snapshots.

use std::fs;

#[test]
#[ignore = "needs a minute, to check every dependency again"]
fn cargo_refuses_each_mistake_with_one_error_that_leaks_nothing() {
    // One `pass` case would make trybuild build all dependencies again, where now it only checks them.
    trybuild::TestCases::new().compile_fail("tests/ui/refused/*.rs");
    for entry in fs::read_dir("tests/ui/refused").unwrap() {
        let snapshot = entry.unwrap().path().with_extension("stderr");
        let text = fs::read_to_string(&snapshot).unwrap();
        let errors: Vec<_> = text.lines().filter(|line| line.starts_with("error")).collect();
        assert_eq!(errors.len(), 1, "{}", snapshot.display());
        assert!(!errors[0].contains("__") && !errors[0].contains("stage::"), "{}", errors[0]);
    }
}
