use iris_ir::ir::{LoadCache, StoreCache};

#[test]
fn modifiers_print_as_triton_spells_them_and_parse_back() {
    assert_eq!(
        LoadCache::ALL.iter().map(|cache| cache.to_string()).collect::<Vec<_>>(),
        ["", ".ca", ".cg", ".cs", ".cv"]
    );
    assert_eq!(
        StoreCache::ALL.iter().map(|cache| cache.to_string()).collect::<Vec<_>>(),
        ["", ".wb", ".cg", ".cs", ".wt"]
    );
    assert_eq!(
        LoadCache::ALL.iter().map(|cache| cache.name().parse::<LoadCache>().unwrap()).collect::<Vec<_>>(),
        LoadCache::ALL
    );
    assert_eq!(
        StoreCache::ALL.iter().map(|cache| cache.name().parse::<StoreCache>().unwrap()).collect::<Vec<_>>(),
        StoreCache::ALL
    );
}

#[test]
fn the_dot_case_and_spaces_do_not_matter() {
    for text in ["cg", ".CG", " Cg\t", " .cg "] {
        assert_eq!((text.parse(), text.parse()), (Ok(LoadCache::Global), Ok(StoreCache::Global)), "{text:?}");
    }
    for text in ["  ", "Default"] {
        assert_eq!(text.parse(), Ok(StoreCache::Default), "{text:?}");
    }
}

#[test]
fn errors_list_the_good_modifiers() {
    let loads =
        [".wt", ".", "..cg", "c g", "\u{1b}[0mé\n"].map(|text| text.parse::<LoadCache>().unwrap_err());
    let stores = ["CV", "fast"].map(|text| text.parse::<StoreCache>().unwrap_err());
    insta::assert_snapshot!(
        loads.iter().chain(&stores).map(|error| format!("{error}\n")).collect::<String>()
    );
}
