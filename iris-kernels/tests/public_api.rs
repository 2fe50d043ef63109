//! The library uses only what a user's crate can name.
//!
//! Cargo lets it depend on the facade alone (the root's `tests/layers.rs` checks that), and rustc keeps private items from
//! it. That leaves the items that are public but `#[doc(hidden)]`, whose names this test looks for in its source.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::{Delimiter, TokenStream, TokenTree};

type Names = BTreeSet<String>;

/// Names of hidden items that the library uses for something else. Add a name only after checking each of its uses.
const NAMESAKES: &[&str] = &[
    // The public module `iris::compiler`, and not `Settings::compiler`.
    "compiler",
    // A field of `KernelError::Arguments`, and not the method of the IR's reductions.
    "operation",
];

/// The keywords that are followed by the name of an item.
const KEYWORDS: &[&str] = &["const", "enum", "fn", "macro_rules", "mod", "static", "struct", "trait", "type"];

#[test]
fn the_library_names_no_hidden_item_of_the_crates_in_cargos_workspace() {
    let library = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut hidden = Names::new();
    for folder in list(library.parent().unwrap()) {
        if folder.file_name().unwrap().to_str().unwrap().starts_with("iris-") && folder != library {
            sources(&folder.join("src")).for_each(|(_, code)| collect_hidden(code, false, &mut hidden));
        }
    }
    assert!(hidden.contains("__private"), "the scan has missed a hidden module: {hidden:?}");
    hidden.retain(|name| !NAMESAKES.contains(&name.as_str()));

    let mut found = Vec::new();
    for (file, code) in sources(&library.join("src")) {
        found
            .extend(used_names(code).intersection(&hidden).map(|name| format!("{}: {name}", file.display())));
    }
    assert_eq!(found, [""; 0], "use a public item, or make this one public and document it");
}

#[test]
fn every_kind_of_hidden_item_is_found() {
    let code = "
        #[doc(hidden)] pub mod module {}
        #[doc(hidden)] pub use other::{Imported, Old as Renamed, inner::{self}};
        #[doc(hidden)] #[macro_export] macro_rules! __macro { () => {} }
        pub struct Shown { #[doc(hidden)] pub field: Map<A, B>, pub shown: u8 }
        pub enum Choice { #[doc(hidden)] Variant(u8), Shown }
        pub trait Trait { #[doc(hidden)] const CONSTANT: u8; fn shown(); }
        impl Shown { #[doc(hidden)] #[inline] pub const unsafe fn method<const N: usize>() {} pub fn shown() {} }
        #[doc(hidden)] impl<T> Other<T> { #[inline] pub fn first() { let local = 0; } pub fn second() {} }
    ";
    let mut hidden = Names::new();
    collect_hidden(code.parse().unwrap(), false, &mut hidden);
    let expected = "CONSTANT Imported Renamed Variant __macro field first inner method module second";
    assert_eq!(Vec::from_iter(hidden).join(" "), expected);
}

#[test]
fn every_kind_of_use_is_found_but_no_local_variable() {
    let code = "use iris::{a, b::c}; fn d(local: E) { f(local != 0, local.g, h::<I>(), j!(local.k())) }";
    let used = used_names(code.parse().unwrap());
    assert_eq!(Vec::from_iter(used).join(" "), "E I a b c d f g h iris j k");
}

fn list(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path())
}

/// Each Rust file under `path`, as tokens. Unlike a syntax tree, they include the bodies and arguments of macros.
fn sources(path: &Path) -> Box<dyn Iterator<Item = (PathBuf, TokenStream)>> {
    if path.is_dir() {
        return Box::new(list(path).flat_map(|path| sources(&path)));
    }
    let is_rust = path.extension().is_some_and(|extension| extension == "rs");
    Box::new(is_rust.then(|| (path.into(), fs::read_to_string(path).unwrap().parse().unwrap())).into_iter())
}

/// Adds the names that `code` declares as hidden. If it is the body of a hidden `impl`, those are all of its items.
fn collect_hidden(code: TokenStream, is_in_hidden_impl: bool, names: &mut Names) {
    let tokens: Vec<_> = code.into_iter().collect();
    let ends_item = |token: &TokenTree| is(token, ";") || is_group(token, Delimiter::Brace);
    for item in tokens.split_inclusive(ends_item) {
        let after_marks = (0..item.len()).filter(|&at| is_hidden_mark(&item[at])).map(|at| &item[at + 1..]);
        let mut is_hidden_impl = false;
        for declaration in after_marks.chain(is_in_hidden_impl.then_some(item)) {
            let idents = declaration.iter().filter(|token| matches!(token, TokenTree::Ident(_)));
            let mut words = idents.map(TokenTree::to_string);
            let is_modifier = |word: &str| ["pub", "unsafe", "extern"].contains(&word);
            match words.find(|word| !is_modifier(word) && !KEYWORDS.contains(&word.as_str())).as_deref() {
                Some("impl") => is_hidden_impl = true,
                Some("use") => collect_imported(declaration, None, names),
                name => names.extend(name.map(String::from)),
            }
        }
        for (at, token) in item.iter().enumerate() {
            if let TokenTree::Group(group) = token {
                collect_hidden(group.stream(), is_hidden_impl && at + 1 == item.len(), names);
            }
        }
    }
}

/// Adds the names under which a `use` tree imports its items. `parent` is what `self` stands for.
fn collect_imported(tree: &[TokenTree], parent: Option<&TokenTree>, names: &mut Names) {
    for path in tree.split(|token| is(token, ",") || is(token, ";")) {
        match path {
            [before @ .., TokenTree::Group(group)] => {
                collect_imported(&Vec::from_iter(group.stream()), before.iter().nth_back(2), names);
            }
            [.., last] if is(last, "self") => names.extend(parent.map(TokenTree::to_string)),
            [.., TokenTree::Ident(last)] => names.extend([last.to_string()]),
            _ => {}
        }
    }
}

/// The identifiers of `code` that can name an item, a field or a variant. That leaves out local variables.
fn used_names(code: TokenStream) -> Names {
    fn collect(code: TokenStream, mut is_in_use: bool, names: &mut Names) {
        let tokens: Vec<_> = code.into_iter().collect();
        for (at, token) in tokens.iter().enumerate() {
            match token {
                TokenTree::Group(group) => collect(group.stream(), is_in_use, names),
                _ if is(token, "use") || is(token, ";") => is_in_use = is(token, "use"),
                TokenTree::Ident(name) => {
                    let is_member = match &tokens[..at] {
                        [.., first, second] if is(second, ":") => is(first, ":"),
                        [.., last] => is(last, ".") || is(last, "fn"),
                        [] => false,
                    };
                    let is_applied = match &tokens[at + 1..] {
                        [first, second, ..] if is(first, ":") => is(second, ":"),
                        [first, TokenTree::Group(_), ..] if is(first, "!") => true,
                        [next, ..] => is_group(next, Delimiter::Parenthesis),
                        [] => false,
                    };
                    let name = name.to_string();
                    if is_in_use || is_member || is_applied || !name.starts_with(char::is_lowercase) {
                        names.insert(name);
                    }
                }
                _ => {}
            }
        }
    }
    let mut names = Names::new();
    collect(code, false, &mut names);
    names
}

fn is_hidden_mark(token: &TokenTree) -> bool {
    is_group(token, Delimiter::Bracket) && token.to_string().replace(' ', "") == "[doc(hidden)]"
}

fn is(token: &TokenTree, text: &str) -> bool {
    !matches!(token, TokenTree::Group(_)) && token.to_string() == text
}

fn is_group(token: &TokenTree, delimiter: Delimiter) -> bool {
    matches!(token, TokenTree::Group(group) if group.delimiter() == delimiter)
}
