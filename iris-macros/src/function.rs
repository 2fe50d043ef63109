//! `#[iris_fn]`: a device function, or a trait or `impl` block of them.

use proc_macro2::TokenStream;
use quote::{ToTokens, format_ident, quote};
use syn::{
    Attribute, Block, Error, FnArg, ImplItem, Item, ItemFn, Result, Signature, TraitItem, Visibility,
    parse_quote,
};

use crate::body;

/// Which attribute a device function has.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    User,
    Builtin,
    Primitive,
}

pub fn expand(arguments: TokenStream, item: TokenStream, kind: Kind) -> TokenStream {
    let mut item = match syn::parse2::<Item>(item) {
        Ok(item) => item,
        Err(error) => return error.into_compile_error(),
    };
    let (mut errors, mut marker) = (Errors::default(), TokenStream::new());
    if !arguments.is_empty() {
        errors.add(arguments, "`#[iris_fn]` takes no arguments");
    }
    match &mut item {
        Item::Fn(ItemFn { sig, block, vis, attrs }) => {
            errors.keep(convert(attrs, sig, Some(block), kind));
            match sig.receiver() {
                Some(it) => errors.add(it, "put `#[iris_fn]` on the whole `impl` block, not on its method"),
                None => marker = marker_type(quote!(#[doc(hidden)]), attrs, vis, &sig.ident),
            }
        }
        Item::Trait(definition) => {
            let mut markers = vec![quote! { #[doc(hidden)] const IRIS_FN_ATTRIBUTE: (); }];
            for member in &mut definition.items {
                if let TraitItem::Fn(syn::TraitItemFn { attrs, sig, default, .. }) = member {
                    errors.keep(convert(attrs, sig, default.as_mut(), kind));
                    markers.extend(errors.keep(marker_members(attrs, &Visibility::Inherited, sig)));
                }
            }
            definition.items.extend(markers.into_iter().map(TraitItem::Verbatim));
        }
        Item::Impl(implementation) => {
            // If only one of a trait and its impl has the attribute, this constant is missing, which is an error.
            let of_trait = implementation.trait_.is_some();
            let mut markers = Vec::from_iter(of_trait.then(|| quote! { const IRIS_FN_ATTRIBUTE: () = (); }));
            for member in &mut implementation.items {
                if let ImplItem::Fn(syn::ImplItemFn { attrs, vis, sig, block, .. }) = member {
                    errors.keep(convert(attrs, sig, Some(block), kind));
                    if !of_trait {
                        markers.extend(errors.keep(marker_members(attrs, vis, sig)));
                    }
                }
            }
            implementation.items.extend(markers.into_iter().map(ImplItem::Verbatim));
        }
        other => errors.add(other, "`#[iris_fn]` goes on a function, a trait or an `impl` block"),
    }
    quote!(#item #marker #errors)
}

/// Adds the twin to a function's body, and strips `#[comptime]` from its parameters.
pub fn convert(
    attributes: &mut Vec<Attribute>,
    signature: &mut Signature,
    body: Option<&mut Block>,
    kind: Kind,
) -> Result<()> {
    if kind != Kind::User {
        attributes.push(parse_quote!(#[track_caller]));
        // Inlined into both forms of each caller, the language's functions would dominate a user's release build.
        if body.is_some() && !attributes.iter().any(|attribute| attribute.path().is_ident("inline")) {
            attributes.push(parse_quote!(#[inline(never)]));
        }
    }
    let comptime: Vec<_> = signature.inputs.iter_mut().map(take_comptime).collect();
    let Some(body) = body.filter(|_| kind != Kind::Primitive) else { return Ok(()) };
    // After an error the body is dropped. It may hold syntax such as `view[i]`, which would give a second error.
    validate(signature).and_then(|()| body::add_twin(signature, &comptime, body)).inspect_err(|_| {
        let inputs = signature.inputs.iter().filter_map(parameter_name);
        *body = parse_quote!({ #(let _ = &#inputs;)* ::core::unreachable!() });
    })
}

/// The name of a parameter, unless it is a pattern.
pub fn parameter_name(parameter: &FnArg) -> Option<syn::Ident> {
    match parameter {
        FnArg::Receiver(receiver) => Some(receiver.self_token.into()),
        FnArg::Typed(typed) if let syn::Pat::Ident(variable) = &*typed.pat => Some(variable.ident.clone()),
        FnArg::Typed(_) => None,
    }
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

/// The `#[cfg]` attributes of an item, which the items generated from it need too.
pub fn cfgs(attributes: &[Attribute]) -> Vec<&Attribute> {
    attributes.iter().filter(|attribute| attribute.path().is_ident("cfg")).collect()
}

/// The type that marks a free function as a device function. It has the function's name, so one `use` imports both.
pub fn marker_type(
    doc: TokenStream,
    attributes: &[Attribute],
    vis: &Visibility,
    name: &syn::Ident,
) -> TokenStream {
    let cfgs = cfgs(attributes);
    quote! {
        #(#cfgs)* #doc
        #[allow(non_camel_case_types, dead_code)]
        #vis enum #name {}
        #(#cfgs)*
        impl ::iris::__private::DeviceFunction for #name {}
    }
}

/// The hidden members that mark an associated function as a device function: one for calls of the form
/// `Type::function()`, and one for `value.method()`.
fn marker_members(attributes: &[Attribute], vis: &Visibility, signature: &Signature) -> Result<TokenStream> {
    let cfgs = cfgs(attributes);
    let head = quote!(#(#cfgs)* #[doc(hidden)] #[allow(warnings, clippy::all)] #[inline(always)] #vis);
    let mut forwarder = Signature { ident: body::associated_marker(&signature.ident), ..signature.clone() };
    let mut arguments = Vec::new();
    for (position, input) in forwarder.inputs.iter_mut().enumerate() {
        arguments.push(match input {
            FnArg::Receiver(receiver) => receiver.self_token.into_token_stream(),
            FnArg::Typed(typed) => {
                let name = format_ident!("argument{position}");
                *typed.pat = parse_quote!(#name);
                name.into_token_stream()
            }
        });
    }
    let (name, generics) = (&signature.ident, turbofish(&signature.generics));
    let mut markers = quote!(#[track_caller] #head #forwarder { Self::#name #generics(#(#arguments),*) });
    if signature.receiver().is_some() {
        let (marker, device) = (body::method_marker(name)?, quote!(::iris::__private::Device));
        markers.extend(quote!(#head fn #marker(&self) -> #device { #device }));
    }
    Ok(markers)
}

/// `::<A, B>`, which passes a function's type and const parameters on to a call.
pub fn turbofish(generics: &syn::Generics) -> TokenStream {
    let names = generics.params.iter().filter_map(|parameter| match parameter {
        syn::GenericParam::Type(parameter) => Some(&parameter.ident),
        syn::GenericParam::Const(parameter) => Some(&parameter.ident),
        syn::GenericParam::Lifetime(_) => None,
    });
    quote!(::<#(#names),*>)
}

/// The errors found so far. Expansion continues after one, so that missing items cause no further errors.
#[derive(Default)]
pub struct Errors(Vec<Error>);

impl Errors {
    fn add(&mut self, code: impl ToTokens, message: &str) {
        self.0.push(Error::new_spanned(code, message));
    }

    pub fn keep<T>(&mut self, outcome: Result<T>) -> Option<T> {
        outcome.map_err(|error| self.0.push(error)).ok()
    }
}

impl ToTokens for Errors {
    fn to_tokens(&self, tokens: &mut TokenStream) {
        tokens.extend(self.0.iter().map(Error::to_compile_error));
    }
}
