//! `#[iris_fn]`: a device function, or a trait or `impl` block of them.

use proc_macro2::TokenStream;
use quote::{ToTokens, format_ident, quote};
use syn::{Attribute, Block, Error, FnArg, ImplItem, Item, ItemFn, Result, Signature, TraitItem, Visibility};

use crate::body;

/// How a function records itself.
#[derive(Clone, Copy, PartialEq)]
pub enum Staging {
    /// Through a twin of its body.
    Twin,
    /// By its own code, as the language's primitives do.
    ByHand,
}

pub fn expand(arguments: TokenStream, item: TokenStream, staging: Staging) -> TokenStream {
    let mut item = match syn::parse2::<Item>(item) {
        Ok(item) => item,
        Err(error) => return error.into_compile_error(),
    };
    let mut errors = Errors::default();
    if !arguments.is_empty() {
        errors.add(Error::new_spanned(arguments, "`#[iris_fn]` takes no arguments"));
    }
    let mut marker = TokenStream::new();
    match &mut item {
        Item::Fn(function) => {
            let ItemFn { sig, block, vis, attrs } = function;
            errors.keep(convert(sig, Some(block), staging));
            let (conditions, name) = (conditions(attrs), &sig.ident);
            marker = type_of_function(quote!(#(#conditions)* #[doc(hidden)]), vis, name, &conditions);
        }
        Item::Trait(definition) => {
            let mut markers = Vec::new();
            for member in &mut definition.items {
                if let TraitItem::Fn(method) = member {
                    errors.keep(convert(&mut method.sig, method.default.as_mut(), staging));
                    markers.extend(errors.keep(markers_of(
                        &method.attrs,
                        &Visibility::Inherited,
                        &method.sig,
                    )));
                }
            }
            markers.push(quote!(
                #[doc(hidden)]
                const IRIS_FN_ATTRIBUTE: ();
            ));
            definition.items.extend(markers.into_iter().map(TraitItem::Verbatim));
        }
        Item::Impl(block) => {
            let mut markers = Vec::new();
            for member in &mut block.items {
                if let ImplItem::Fn(method) = member {
                    errors.keep(convert(&mut method.sig, Some(&mut method.block), staging));
                    if block.trait_.is_none() {
                        markers.extend(errors.keep(markers_of(&method.attrs, &method.vis, &method.sig)));
                    }
                }
            }
            // A trait and its impls need the attribute together, or one of them is short of this constant.
            markers.extend(block.trait_.is_some().then(|| {
                quote!(
                    const IRIS_FN_ATTRIBUTE: () = ();
                )
            }));
            block.items.extend(markers.into_iter().map(ImplItem::Verbatim));
        }
        other => errors
            .add(Error::new_spanned(other, "`#[iris_fn]` goes on a function, a trait or an `impl` block")),
    }
    if let Item::Fn(function) = &item
        && let Some(receiver) = function.sig.receiver()
    {
        errors.add(Error::new_spanned(
            receiver,
            "put `#[iris_fn]` on the whole `impl` block, not on its method",
        ));
        marker = TokenStream::new();
    }
    quote!(#item #marker #errors)
}

/// Gives a function its twin, and says which of its inputs are `#[comptime]`. The attributes go either way, and
/// after an error the body is dropped, so that one mistake gives one message.
pub fn convert(signature: &mut Signature, body: Option<&mut Block>, staging: Staging) -> Result<Vec<bool>> {
    let comptime: Vec<_> = signature.inputs.iter_mut().map(take_comptime).collect();
    let Some(body) = body.filter(|_| staging == Staging::Twin) else { return Ok(comptime) };
    let mut converted = body.clone();
    let outcome = validate(signature).and_then(|()| body::add_twin(signature, &comptime, &mut converted));
    *body = match outcome {
        Ok(()) => converted,
        // It may hold what only a twin's macro understands, such as `view[i]`.
        Err(_) => {
            let inputs = signature.inputs.iter().filter_map(|input| match input {
                FnArg::Typed(typed) if let syn::Pat::Ident(variable) = &*typed.pat => Some(&variable.ident),
                _ => None,
            });
            syn::parse_quote!({ #(let _ = &#inputs;)* ::core::unreachable!() })
        }
    };
    outcome.map(|()| comptime)
}

fn validate(signature: &Signature) -> Result<()> {
    let Signature { constness, asyncness, unsafety, abi, .. } = signature;
    let qualifiers = quote!(#constness #asyncness #unsafety #abi);
    if qualifiers.is_empty() {
        return Ok(());
    }
    Err(Error::new_spanned(&qualifiers, format!("a device function cannot be `{qualifiers}`")))
}

fn take_comptime(input: &mut FnArg) -> bool {
    let (FnArg::Typed(syn::PatType { attrs, .. }) | FnArg::Receiver(syn::Receiver { attrs, .. })) = input;
    attrs.extract_if(.., |attribute| is_comptime(attribute)).count() > 0
}

pub fn is_comptime(attribute: &Attribute) -> bool {
    attribute.path().is_ident("comptime")
}

/// The `#[cfg]`s of an item, which whatever is generated from it needs too.
pub fn conditions(attributes: &[Attribute]) -> Vec<&Attribute> {
    attributes.iter().filter(|attribute| attribute.path().is_ident("cfg")).collect()
}

/// A type with the function's name, so that one `use` brings both. It shows that kernels can call the function.
pub fn type_of_function(
    attributes: TokenStream,
    visibility: &Visibility,
    name: &syn::Ident,
    conditions: &[&Attribute],
) -> TokenStream {
    quote! {
        #attributes
        #[allow(non_camel_case_types, dead_code)]
        #visibility enum #name {}
        #(#conditions)*
        impl ::iris::stage::DeviceFunction for #name {}
    }
}

/// The hidden members that show that kernels can call a member function, in either syntax.
fn markers_of(
    attributes: &[Attribute],
    visibility: &Visibility,
    signature: &Signature,
) -> Result<TokenStream> {
    let conditions = conditions(attributes);
    let head = quote!(#(#conditions)* #[doc(hidden)] #[allow(warnings, clippy::all)]);
    let mut forwarder = Signature { ident: body::associated_marker(&signature.ident), ..signature.clone() };
    let mut arguments = Vec::new();
    for (position, input) in forwarder.inputs.iter_mut().enumerate() {
        arguments.push(match input {
            FnArg::Receiver(receiver) => receiver.self_token.into_token_stream(),
            FnArg::Typed(typed) => {
                let name = format_ident!("argument{position}");
                *typed.pat = syn::parse_quote!(#name);
                name.into_token_stream()
            }
        });
    }
    let (name, generics) = (&signature.ident, turbofish(&signature.generics));
    let mut markers =
        quote!(#head #[track_caller] #visibility #forwarder { Self::#name #generics(#(#arguments),*) });
    if signature.receiver().is_some() {
        let marker = body::method_marker(name)?;
        markers.extend(
            quote!(#head #visibility fn #marker(&self) -> ::iris::stage::Device { ::iris::stage::Device }),
        );
    }
    Ok(markers)
}

/// Passes on a function's type and const parameters.
pub fn turbofish(generics: &syn::Generics) -> TokenStream {
    let names = generics.params.iter().filter_map(|parameter| match parameter {
        syn::GenericParam::Type(parameter) => Some(&parameter.ident),
        syn::GenericParam::Const(parameter) => Some(&parameter.ident),
        syn::GenericParam::Lifetime(_) => None,
    });
    quote!(::<#(#names),*>)
}

/// The mistakes found so far. The expansion goes on without them, so that they cause no others.
#[derive(Default)]
pub struct Errors(Vec<Error>);

impl Errors {
    pub fn add(&mut self, error: Error) {
        self.0.push(error);
    }

    pub fn keep<T>(&mut self, outcome: Result<T>) -> Option<T> {
        outcome.map_err(|error| self.add(error)).ok()
    }
}

impl ToTokens for Errors {
    fn to_tokens(&self, tokens: &mut TokenStream) {
        tokens.extend(self.0.iter().map(Error::to_compile_error));
    }
}
