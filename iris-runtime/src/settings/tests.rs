use std::os::unix::ffi::OsStringExt;

use super::*;

fn read(variable: &str, value: impl Into<OsString>) -> Result<Settings, Error> {
    let value = value.into();
    Settings::default().with_variables(&|name| (name == variable).then(|| value.clone()))
}

#[test]
fn values_work_as_people_type_them() {
    for (variable, typed, meant) in [
        ("IRIS_DEVICE", " CPU ", "cpu"),
        ("IRIS_THREADS", " 3", "3"),
        ("IRIS_HEAP_SIZE", "512M", "512MiB"),
        ("IRIS_HEAP_SIZE", "1.5 gib", "1536MiB"),
        ("IRIS_HEAP_SIZE", "2 g", "2GiB"),
        ("IRIS_HEAP_SIZE", "1MB", "1000000"),
        ("IRIS_HEAP_SIZE", "4097", "4097"),
        ("IRIS_ALLOCATOR", "VMem", "vmem"),
        ("IRIS_TIMEOUT", "30", "30s"),
        ("IRIS_TIMEOUT", "0.5", "500ms"),
        ("IRIS_TIMEOUT", "5M", "5m"),
        ("IRIS_TIMEOUT", "1.5 S", "1s 500ms"),
        ("IRIS_TIMEOUT", " Off", "off"),
        ("IRIS_CACHE_DIR", "0", "off"),
        ("IRIS_CACHE_SIZE", "200m", "200MiB"),
        ("IRIS_CACHE_SIZE", "OFF", "off"),
        ("IRIS_TRACE", "./off", "./off"),
        ("IRIS_OPTIMIZE", "False", "off"),
        ("IRIS_LOG_LEVEL", "WARNING", "warn"),
        ("IRIS_LOGS", " ASM , +Heap,,-launch,world,kernel=trace", "asm,world,+heap,-launch,kernel=trace"),
        ("IRIS_LOG_RANKS", "6, 0 - 2,", "0,1,2,6"),
        ("IRIS_DUMP_TARGETS", "SM_90, gfx942,sm_90,", "sm_90,gfx942"),
        ("IRIS_TRACE", "a b.json", "a b.json"),
        ("IRIS_TRACE_ANNOTATION_LEVEL", " 1 ", "1"),
    ] {
        let settings = read(variable, typed).unwrap();
        assert!(settings.variables().contains(&(variable, meant.into())), "{typed}: {settings:?}");
        assert_eq!(read(variable, meant).unwrap(), settings, "{meant}");
    }
}

#[test]
fn a_bad_value_names_the_variable_and_what_would_do() {
    for (variable, values, remedy) in [
        ("IRIS_DEVICE", &["tpu"][..], "reference"),
        ("IRIS_THREADS", &["0", "-1", "5000", "two"], "1 to 4096"),
        ("IRIS_HEAP_SIZE", &["-1", "M", "1Q", "1e9", "1,000", "99999999999999999999G"], "512M"),
        ("IRIS_HEAP_SIZE", &["0", "17T"], "16TiB"),
        ("IRIS_ALLOCATOR", &["bump"], "vmem"),
        ("IRIS_TIMEOUT", &["0", "0s", "-3", "nan", "inf", "soon", "900years"], "30s"),
        ("IRIS_CACHE_SIZE", &["0"], "IRIS_CACHE_DIR=off"),
        ("IRIS_TRACE", &["1", "on", "True"], "expected a path"),
        ("IRIS_LOG_DIR", &["1"], "`./1`"),
        ("IRIS_OPTIMIZE", &["2"], "on or off"),
        ("IRIS_LOG_LEVEL", &["verbose", "3"], "trace, debug, info"),
        ("IRIS_LOGS", &["ptx", "help", "+"], "ir_post_fusion"),
        ("IRIS_LOGS", &["-asm"], "on or off"),
        ("IRIS_LOGS", &["heap=loud"], "trace, debug, info"),
        ("IRIS_LOG_RANKS", &["3-1", "16384", "0-99999999999", "x"], "0,4-7"),
        ("IRIS_DUMP_TARGETS", &["sm_90,sm_10"], "gfx942"),
        ("IRIS_TRACE_ANNOTATION_LEVEL", &["2"], "0 (compact"),
    ] {
        for value in values {
            let message = read(variable, value).unwrap_err().to_string();
            assert!(message.starts_with(&format!("{variable}={value:?}")), "{message}");
            assert!(message.contains(remedy), "{message}");
        }
    }
}

#[test]
fn waits_last_half_an_hour_unless_the_limit_is_off() {
    assert_eq!(Settings::default().timeout, Duration::from_secs(1800));
    assert_eq!(read("IRIS_TIMEOUT", "off").unwrap().timeout, Duration::MAX);
}

#[test]
fn off_is_no_path_and_overrides_the_code() {
    let on = Settings::default().with_cache_dir("a").with_bundle("b").with_log_dir("c");
    let on = on.with_kernel_artifacts_dir("d").with_trace("e");
    let paths = ["IRIS_CACHE_DIR", "IRIS_BUNDLE", "IRIS_LOG_DIR", "IRIS_KERNEL_ARTIFACTS_DIR", "IRIS_TRACE"];
    for off in ["0", "off", " OFF ", "false", "no"] {
        let settings = on.clone().with_variables(&|name| paths.contains(&name).then(|| off.into()));
        assert_eq!(settings, Ok(Settings { cache_dir: None, ..Settings::default() }), "{off}");
    }
}

#[test]
fn an_empty_variable_is_unset() {
    for (variable, _) in Settings::default().variables() {
        assert_eq!(read(variable, ""), Ok(Settings::default()));
        assert_eq!(read(variable, " \t"), Ok(Settings::default()));
    }
}

#[test]
fn only_paths_may_be_other_than_utf8() {
    let value = OsString::from_vec(b"caf\xe9".to_vec());
    assert_eq!(read("IRIS_TRACE", value.clone()).unwrap().trace, Some(value.clone().into()));
    assert_eq!(read("IRIS_LOG_LEVEL", value).unwrap_err().variable, "IRIS_LOG_LEVEL");
}
