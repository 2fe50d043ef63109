use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::{CString, OsString};
use std::fmt::Debug;
use std::net::SocketAddr;
use std::time::Duration;

use serde_json::json;

use super::*;

macro_rules! values {
    ($($item:item)*) => { $(#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)] $item)* };
}

values! {
    struct Unit;
    struct Newtype<T>(T);
    struct Holder<T> { value: T }
    enum Plain { Unit, Newtype(Option<()>), Tuple(u8, i8), Struct { x: u8 }, EmptyStruct {} }
    struct Flat<T> { first: u8, #[serde(flatten)] rest: T }
    #[serde(untagged)]
    enum Untagged<T> { Flag(bool), Holder { value: T } }
    #[serde(tag = "kind")]
    enum Tagged<T> { Empty, Holder { value: T } }
    #[serde(tag = "kind", content = "contents")]
    enum Adjacent<T> { Empty, Pair(u8, T) }
}

fn sent<T: Serialize + DeserializeOwned>(value: &T) -> Result<T> {
    decode(&encode(value)?)
}

#[track_caller]
fn check<T: Serialize + DeserializeOwned + PartialEq + Debug>(value: T) {
    assert_eq!(sent(&value).unwrap(), value);
}

/// By itself, and in each kind of type whose shape depends on its data.
#[track_caller]
fn check_everywhere<T: Serialize + DeserializeOwned + PartialEq + Debug + Clone>(value: T) {
    check(Flat { first: 1, rest: Holder { value: value.clone() } });
    check([Untagged::Flag(true), Untagged::Holder { value: value.clone() }]);
    check([Tagged::Empty, Tagged::Holder { value: value.clone() }]);
    check([Adjacent::Empty, Adjacent::Pair(1, value.clone())]);
    check(value);
}

#[test]
fn a_skipped_field_moves_no_other() {
    values! {
        struct Config {
            #[serde(skip_serializing_if = "Option::is_none")]
            seed: Option<u8>,
            step: u8,
            sizes: Vec<u8>,
        }
        struct Derived { #[serde(skip_deserializing)] total: u8, step: u8 }
        enum Mode { #[serde(skip)] _Private, Fast, Exact }
    }
    check_everywhere([None, Some(1)].map(|seed| Config { seed, step: 0, sizes: vec![2, 4, 8] }));
    check_everywhere([Mode::Fast, Mode::Exact]);
    assert_eq!(sent(&Derived { total: 1, step: 2 }).unwrap(), Derived { total: 0, step: 2 });
}

#[test]
fn a_some_of_nothing_stays_some() {
    check_everywhere([None, Some(None), Some(Some(0_u8))]);
    check_everywhere((Some(()), None::<()>, Some(Unit), Some(Newtype(None::<u8>)), Some(json!(null))));
}

#[test]
fn enums_maps_and_the_standard_types_travel() {
    use Plain::*;
    check_everywhere([Unit, Newtype(None), Newtype(Some(())), Tuple(1, -1), Struct { x: 1 }, EmptyStruct {}]);
    check_everywhere(BTreeMap::from([((1_u8, None), 'a'), ((1, Some(vec![-1_i64])), '\u{10ffff}')]));
    check_everywhere(json!({"a": [1, -2, 1.0, null, "x", {"b": true}, [], {}], "c": u64::MAX}));
    check_everywhere(("[::1]:80".parse::<SocketAddr>().unwrap(), Duration::MAX, 1..3_u16, Err::<u8, _>(())));
    check_everywhere((CString::new([0xff]).unwrap(), OsString::from("a"), String::new(), [0_u8; 0]));
    check(Flat { first: 1, rest: BTreeMap::from([("key".to_owned(), 1.5)]) });
    check(Flat { first: 1, rest: Struct { x: 1 } });
}

#[test]
fn numbers_keep_every_bit() {
    check((u128::MAX, i128::MIN, u64::MAX, i64::MIN, i32::MIN, u32::MAX, i16::MIN));
    for bits in [0x8000_0000, 0x7fc0_0000, 0xffc0_1234, 0x7f80_0001, 1] {
        assert_eq!(sent(&f32::from_bits(bits)).unwrap().to_bits(), bits);
    }
    for bits in [1 << 63, 0x7ff8 << 48, 0xfff0 << 48 | 1, 1] {
        let flat = Flat { first: 0, rest: Holder { value: f64::from_bits(bits) } };
        assert_eq!(sent(&flat).unwrap().rest.value.to_bits(), bits);
    }
}

#[test]
fn a_type_may_write_other_names_than_it_reads() {
    values! {
        #[serde(rename_all(serialize = "camelCase"))]
        struct Limits { max_steps: Option<u8>, #[serde(rename = "a b")] other: u8 }
        #[serde(rename_all(serialize = "UPPERCASE"))]
        enum Mode { Fast, Exact }
    }
    values! {
        #[serde(tag = "type")]
        struct Labelled { #[serde(skip_serializing_if = "Option::is_none")] note: Option<String> }
        struct Renamed { #[serde(rename(serialize = "n"))] steps: Option<u8> }
        struct Aliased { #[serde(rename(serialize = "n"), alias = "n")] steps: Option<u8> }
    }
    assert!(sent(&Renamed { steps: Some(3) }).unwrap_err().to_string().contains(r#"alias = "n""#));
    check((Labelled { note: None }, Aliased { steps: Some(3) }));
    check((Limits { max_steps: Some(3), other: 4 }, Mode::Fast, Mode::Exact));
}

#[test]
fn a_value_that_would_arrive_changed_is_refused() {
    values! {
        struct Renamed { #[serde(rename(serialize = "learningRate"))] lr: Option<f32>, #[serde(alias = "n")] steps: u32 }
        #[serde(untagged)]
        enum Number { Float(f64), Integer(i64) }
        struct Derived { #[serde(skip_deserializing)] total: u8 }
        struct Sparse { #[serde(skip_serializing_if = "Vec::is_empty")] sizes: Vec<u8> }
    }
    #[track_caller]
    fn refused<T: Serialize + DeserializeOwned>(value: T, cause: &str) {
        let error = encode(&value).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    refused(Holder { value: [Renamed { lr: Some(0.1), steps: 3 }] }, "changed in `learningRate`");
    refused(Number::Integer(i64::MAX - 1), "untagged enum");
    refused(HashMap::from([(1, Number::Float(1.0)), (2, Number::Integer(2))]), "untagged enum");
    refused(Tagged::Holder { value: Derived { total: 1 } }, "#[serde(skip)]");
    refused(Sparse { sizes: vec![] }, "`sizes`; if it may be left out, give it `#[serde(default)]`");
    check((Renamed { lr: None, steps: 3 }, Number::Float(0.5)));
}

#[test]
fn hash_maps_and_sets_may_come_back_in_another_order() {
    let sets = (0..20_u8).map(|key| (key.to_string(), HashSet::<u8>::from_iter(0..key)));
    let (map, set) = (HashMap::<_, _>::from_iter(sets), HashSet::<i64>::from_iter(0..50));
    check_everywhere((map.clone(), set));
    check(Flat { first: 1, rest: map });
}

#[test]
fn a_byte_takes_one_byte() {
    assert!(encode(&vec![255_u8; 1000]).unwrap().len() < 1010);
}

#[test]
fn a_deep_value_travels() {
    values!(
        struct List(Option<Box<List>>);
    );
    check((0..200).fold(List(None), |list, _| List(Some(list.into()))));
}

#[test]
fn names_are_sent_once() {
    assert!(encode(&vec![Holder { value: 1_u8 }; 1000]).unwrap().len() < 5100);
}

#[test]
fn what_cannot_travel_is_an_error_with_its_cause() {
    values!(
        struct Pair(
            #[serde(default, skip_serializing_if = "Option::is_none")] Option<u8>,
            #[serde(default)] u8,
        );
    );
    assert!(sent(&Pair(None, 5)).unwrap_err().to_string().contains("give the fields names"));
    // serde itself has no 128-bit integers in these.
    assert!(sent(&Tagged::Holder { value: 1_u128 }).unwrap_err().to_string().contains("u128"));
    let cell = std::cell::RefCell::new(0);
    let _borrowed = cell.borrow_mut();
    assert!(encode(&cell).unwrap_err().to_string().contains("borrowed"));
}
