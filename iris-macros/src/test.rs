//! `#[iris::test]`: one test for each world that the arguments describe.

use std::fmt::Display;

use proc_macro2::{Span, TokenStream};
use quote::{format_ident, quote, quote_spanned};
use syn::parse::{Parse, ParseStream, Parser};
use syn::spanned::Spanned;
use syn::{Attribute, Error, Ident, ItemFn, LitInt, LitStr, Result, Token, bracketed, token};

/// A copy of `iris_ir::abi::MAX_RANKS`, which the runtime enforces.
const MAX_RANKS: usize = 256;

const DEFAULT_RANKS: [usize; 3] = [1, 2, 4];

/// The devices of `devices = all`: those that every machine has. `IRIS_DEVICE` moves a test to a GPU.
const DEVICES: [&str; 4] = ["reference", "cpu", "simt32", "simt64"];
const GPUS: [&str; 2] = ["cuda", "hip"];
const RUN_AS: [&str; 2] = ["threads", "processes"];
const ALLOCATORS: [&str; 2] = ["fixed", "vmem"];

#[derive(Default)]
struct Options {
    ranks: Option<Vec<usize>>,
    devices: Option<Vec<&'static str>>,
    run_as: Option<Vec<&'static str>>,
    allocators: Option<Vec<&'static str>>,
    heap_size: Option<LitStr>,
    timeout: Option<LitStr>,
}

pub fn expand(args: TokenStream, item: TokenStream) -> TokenStream {
    let expansion = syn::parse2(item).and_then(|function| {
        let options = parse_options(args)?;
        validate(&function)?;
        Ok(generate(&options, function))
    });
    expansion.unwrap_or_else(Error::into_compile_error)
}

fn parse_options(args: TokenStream) -> Result<Options> {
    let mut options = Options::default();
    let parser = syn::meta::parser(|meta| {
        let key = meta.path.get_ident().map(Ident::to_string).unwrap_or_default();
        let repeated = match key.as_str() {
            "ranks" => options.ranks.replace(list(meta.value()?, world_size)?).is_some(),
            "devices" => options.devices.replace(names(meta.value()?, &DEVICES, &GPUS)?).is_some(),
            "run_as" => options.run_as.replace(names(meta.value()?, &RUN_AS, &[])?).is_some(),
            "allocators" => options.allocators.replace(names(meta.value()?, &ALLOCATORS, &[])?).is_some(),
            "heap_size" => options.heap_size.replace(Parse::parse(meta.value()?)?).is_some(),
            "timeout" => options.timeout.replace(Parse::parse(meta.value()?)?).is_some(),
            _ => {
                return Err(meta.error(
                    "unknown argument; `#[iris::test]` takes `ranks`, `devices`, `run_as`, `allocators`, \
                     `heap_size` and `timeout`",
                ));
            }
        };
        if repeated { Err(Error::new_spanned(meta.path, format!("`{key}` is given twice"))) } else { Ok(()) }
    });
    parser.parse2(args)?;
    Ok(options)
}

fn world_size(input: ParseStream) -> Result<usize> {
    let literal: LitInt = input.parse()?;
    let size = literal.base10_parse().ok().filter(|size| (1..=MAX_RANKS).contains(size));
    size.ok_or_else(|| Error::new(literal.span(), format!("a world has 1 to {MAX_RANKS} ranks")))
}

/// Parses the word `all`, or a list of names from `all` and `others`.
fn names(input: ParseStream, all: &[&'static str], others: &[&'static str]) -> Result<Vec<&'static str>> {
    if input.fork().parse::<Ident>().is_ok_and(|word| word == "all") {
        return input.parse::<Ident>().map(|_| all.to_vec());
    }
    let valid = [all, others].concat();
    list(input, |input| {
        let span = input.span();
        let name =
            input.parse::<Ident>().ok().and_then(|word| valid.iter().copied().find(|name| word == name));
        name.ok_or_else(|| Error::new(span, format!("expected `all`, or any of `{}`", valid.join("`, `"))))
    })
}

/// Parses one item, or several distinct items in brackets.
fn list<T: PartialEq + Display>(
    input: ParseStream,
    item: impl Fn(ParseStream) -> Result<T>,
) -> Result<Vec<T>> {
    if !input.peek(token::Bracket) {
        return Ok(vec![item(input)?]);
    }
    let content;
    let brackets = bracketed!(content in input);
    let mut items = Vec::new();
    while !content.is_empty() {
        let (span, next) = (content.span(), item(&content)?);
        if items.contains(&next) {
            return Err(Error::new(span, format!("`{next}` is listed twice")));
        }
        items.push(next);
        if !content.is_empty() {
            content.parse::<Token![,]>()?;
        }
    }
    if items.is_empty() {
        return Err(Error::new(brackets.span.join(), "an empty list would leave no test"));
    }
    Ok(items)
}

fn validate(function: &ItemFn) -> Result<()> {
    let signature = &function.sig;
    let is_plain = signature.generics.params.is_empty() && signature.asyncness.is_none();
    if !is_plain || signature.inputs.len() != 1 {
        let message = "an `#[iris::test]` function is `fn(ctx: &iris::Context)`, and may return a `Result`";
        return Err(Error::new(signature.ident.span(), message));
    }
    Ok(())
}

/// Keeps the function, and puts its tests in a module of the same name.
fn generate(options: &Options, mut function: ItemFn) -> TokenStream {
    let is_for_tests = |attribute: &mut Attribute| {
        ["ignore", "should_panic"].iter().any(|name| attribute.path().is_ident(name))
    };
    let test_attributes: Vec<_> = function.attrs.extract_if(.., is_for_tests).collect();
    let name = &function.sig.ident;
    let body = quote_spanned!(function.sig.span()=> |ctx| ::iris::__private::Verdict::into_result(super::#name(ctx)));
    let sizes = options.ranks.as_deref().unwrap_or(&DEFAULT_RANKS);
    let (heap_size, timeout) = (optional(options.heap_size.as_ref()), optional(options.timeout.as_ref()));

    let mut tests = TokenStream::new();
    for device in each(&options.devices) {
        for &size in sizes {
            for run_as in each(&options.run_as) {
                for allocator in each(&options.allocators) {
                    let ranks = format!("ranks_{size}");
                    let parts: Vec<_> =
                        [device, Some(&ranks), run_as, allocator].into_iter().flatten().collect();
                    let test_name = parts.join("_");
                    let test = format_ident!("{test_name}", span = Span::call_site());
                    let (processes, device, allocator) =
                        (run_as == Some("processes"), optional(device), optional(allocator));
                    tests.extend(quote! {
                        #[::core::prelude::v1::test]
                        #(#test_attributes)*
                        fn #test() {
                            ::iris::__private::Case {
                                module: ::core::module_path!(),
                                name: #test_name,
                                body: #body,
                                world_size: #size,
                                world_sizes: &[#(#sizes),*],
                                processes: #processes,
                                device: #device,
                                allocator: #allocator,
                                heap_size: #heap_size,
                                timeout: #timeout,
                            }
                            .run();
                        }
                    });
                }
            }
        }
    }
    quote! {
        #[cfg(test)]
        #function

        #[cfg(test)]
        mod #name {
            #tests
        }
    }
}

/// Each choice, or one `None` if the option was not given.
fn each(choices: &Option<Vec<&'static str>>) -> Vec<Option<&'static str>> {
    choices.as_ref().map_or(vec![None], |choices| choices.iter().copied().map(Some).collect())
}

fn optional(value: Option<impl quote::ToTokens>) -> TokenStream {
    value.map_or(quote!(::core::option::Option::None), |value| quote!(::core::option::Option::Some(#value)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn check_refusal(args: TokenStream, item: TokenStream, message: &str) {
        let expansion = expand(args, item).to_string();
        assert_eq!(expansion.matches("compile_error").count(), 1, "{expansion}");
        assert!(expansion.contains(message), "{expansion}");
    }

    #[test]
    fn each_mistake_is_one_error() {
        let good = || {
            quote!(
                fn case(ctx: &Context) -> Result<()> {
                    Ok(())
                }
            )
        };
        check_refusal(quote!(rank = 2), good(), "unknown argument");
        check_refusal(quote!(ranks = [1, 0]), good(), "1 to 256 ranks");
        check_refusal(quote!(ranks = [257]), good(), "1 to 256 ranks");
        check_refusal(quote!(ranks = []), good(), "no test");
        check_refusal(quote!(ranks = [2, 2]), good(), "`2` is listed twice");
        check_refusal(quote!(ranks = 2, ranks = 3), good(), "`ranks` is given twice");
        check_refusal(quote!(devices = [gpu]), good(), "`reference`, `cpu`");
        check_refusal(quote!(run_as = "threads"), good(), "`threads`, `processes`");
        check_refusal(
            quote!(),
            quote!(
                fn case() {}
            ),
            "fn(ctx: &iris::Context)",
        );
    }
}
