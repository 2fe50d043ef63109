//! `#[iris_kernel]`: a device function, and the host functions that instantiate and launch it.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::parse::Parser;
use syn::spanned::Spanned;
use syn::{Error, FnArg, GenericParam, Ident, ItemFn, Pat, Result, ReturnType, Signature, Type, parse_quote};

use crate::function::{self, Errors, Staging};

pub fn expand(arguments: TokenStream, item: TokenStream) -> TokenStream {
    let Ok(mut function) = syn::parse2::<ItemFn>(item.clone()) else {
        let error = Error::new(Span::call_site(), "`#[iris_kernel]` goes on a function").into_compile_error();
        return quote!(#error #item);
    };
    let mut errors = Errors::default();
    let parameters = errors.keep(parameters(&function.sig));
    errors.keep(function::convert(&mut function.sig, Some(&mut function.block), Staging::Twin));
    let Some(parameters) = parameters else { return quote!(#function #errors) };
    let options = errors.keep(Options::parse(arguments, &parameters)).unwrap_or_default();

    let ItemFn { attrs, vis, sig, .. } = &function;
    let (name, conditions) = (&sig.ident, function::conditions(attrs));
    let summary = format!("Launches the kernel [`{name}()`].");
    let host_type =
        function::type_of_function(quote!(#(#conditions)* #[doc = #summary]), vis, name, &conditions);
    let (instantiate, launch) = (instantiate(sig, &parameters), launch(sig, &parameters, &options));
    quote! {
        #function
        #host_type
        #(#conditions)*
        #[allow(dead_code, clippy::too_many_arguments, clippy::multiple_bound_locations)]
        impl #name {
            /// The instantiation for these generic arguments and comptime values, to prepare it or read its IR.
            #[inline]
            #vis #instantiate

            /// Queues one program for each point of `grid`. The first launch of an instantiation compiles it.
            #[inline]
            #[track_caller]
            #vis #launch
        }
        #errors
    }
}

struct Options {
    level: Ident,
    skipped: Vec<Ident>,
}

impl Default for Options {
    fn default() -> Self {
        Self { level: parse_quote!(DEBUG), skipped: Vec::new() }
    }
}

impl Options {
    fn parse(arguments: TokenStream, parameters: &[Parameter]) -> Result<Self> {
        let mut options = Self::default();
        let parser = syn::meta::parser(|argument| {
            if argument.path.is_ident("level") {
                options.level = crate::entry::level(&argument.value()?.parse()?)?;
                Ok(())
            } else if argument.path.is_ident("skip") {
                argument.parse_nested_meta(|skipped| {
                    let parameter =
                        parameters.iter().find(|parameter| skipped.path.is_ident(&parameter.name));
                    let parameter =
                        parameter.ok_or_else(|| skipped.error("the kernel has no such parameter"))?;
                    options.skipped.push(parameter.name.clone());
                    Ok(())
                })
            } else {
                Err(argument.error("unknown argument; `#[iris_kernel]` takes `level = \"…\"` and `skip(…)`"))
            }
        });
        parser.parse2(arguments)?;
        Ok(options)
    }
}

struct Parameter {
    name: Ident,
    ty: Type,
    is_comptime: bool,
}

impl Parameter {
    /// The one place where the type is required to be a parameter type, however often it is expanded.
    fn passing(&self) -> TokenStream {
        let ty = &self.ty;
        quote_spanned!(ty.span()=> ::iris::stage::passing::<#ty>())
    }
}

fn parameters(signature: &Signature) -> Result<Vec<Parameter>> {
    if let ReturnType::Type(_, output) = &signature.output {
        return Err(Error::new_spanned(output, "a kernel returns nothing; store the result through a view"));
    }
    if let Some(lifetime) = signature.generics.lifetimes().next() {
        return Err(Error::new_spanned(lifetime, "a kernel cannot have a lifetime parameter"));
    }
    let parameter = |(position, input): (usize, &FnArg)| match input {
        FnArg::Receiver(receiver) => {
            Err(Error::new_spanned(receiver, "a kernel is a free function, not a method"))
        }
        FnArg::Typed(typed) if let Type::ImplTrait(ty) = &*typed.ty => {
            Err(Error::new_spanned(ty, "a kernel cannot take `impl Trait`; name the type parameter"))
        }
        FnArg::Typed(typed) => Ok(Parameter {
            name: match &*typed.pat {
                Pat::Ident(variable) => variable.ident.clone(),
                _ => quote::format_ident!("argument{position}"),
            },
            ty: (*typed.ty).clone(),
            is_comptime: typed.attrs.iter().any(function::is_comptime),
        }),
    };
    signature.inputs.iter().enumerate().map(parameter).collect()
}

/// The kernel's generics, fit to key a table of its instantiations.
fn host_generics(signature: &Signature) -> (TokenStream, TokenStream) {
    let mut generics = signature.generics.clone();
    generics.type_params_mut().for_each(|parameter| parameter.bounds.push(parse_quote!('static)));
    let (declaration, _, conditions) = generics.split_for_impl();
    (declaration.into_token_stream(), conditions.into_token_stream())
}

/// The name of each generic parameter, and an expression that shows its argument.
fn generic_arguments(signature: &Signature) -> impl Iterator<Item = (String, TokenStream)> {
    signature.generics.params.iter().filter_map(|parameter| match parameter {
        GenericParam::Type(syn::TypeParam { ident, .. }) => {
            Some((ident.to_string(), quote!(::iris::stage::TypeName::of::<#ident>())))
        }
        GenericParam::Const(syn::ConstParam { ident, .. }) => Some((ident.to_string(), quote!(#ident))),
        GenericParam::Lifetime(_) => None,
    })
}

fn instantiate(signature: &Signature, parameters: &[Parameter]) -> TokenStream {
    let ((generics, conditions), turbofish) =
        (host_generics(signature), function::turbofish(&signature.generics));
    let comptime: Vec<_> = parameters.iter().filter(|parameter| parameter.is_comptime).collect();
    let inputs = comptime.iter().map(|Parameter { name, ty, .. }| quote!(#name: #ty));
    let key = comptime.iter().fold(quote!(()), |rest, Parameter { name, ty, .. }| {
        quote_spanned!(ty.span()=> (::iris::stage::Comptime::new(#name).key(), #rest))
    });
    let named = comptime.iter().map(|Parameter { name, .. }| (name.to_string(), quote!(#name)));
    let shown = generic_arguments(signature).chain(named).map(|(name, value)| quote!((#name, &#value)));

    let supply = Ident::new("supply", Span::mixed_site());
    let arguments = parameters.iter().map(|parameter @ Parameter { name, .. }| {
        let (passing, text) = (parameter.passing(), name.to_string());
        if parameter.is_comptime {
            quote!(#supply.comptime(#name))
        } else {
            quote!(#supply.next(#passing, #text))
        }
    });
    let (name, text) = (&signature.ident, signature.ident.to_string());
    let (file, line) =
        (quote_spanned!(name.span()=> ::core::file!()), quote_spanned!(name.span()=> ::core::line!()));
    quote! {
        fn kernel #generics(#(#inputs),*) -> ::iris::Result<&'static ::iris::kernel::Kernel> #conditions {
            #[allow(unused_imports)]
            use ::iris::stage::WithoutEq as _;
            static INSTANCES: ::iris::stage::Instances = ::iris::stage::Instances::new(#text, #file, #line);
            INSTANCES.get(
                #key,
                move |#supply| #name #turbofish(#(#arguments),*),
                move || ::iris::stage::specialization(&[#(#shown),*]),
            )
        }
    }
}

fn launch(signature: &Signature, parameters: &[Parameter], options: &Options) -> TokenStream {
    let ((generics, conditions), turbofish) =
        (host_generics(signature), function::turbofish(&signature.generics));
    let [queue, grid, kernel, words] =
        ["queue", "grid", "kernel", "words"].map(|name| Ident::new(name, Span::mixed_site()));
    let inputs = parameters.iter().map(|Parameter { name, ty, is_comptime }| match is_comptime {
        true => quote!(#name: #ty),
        false => quote!(#name: impl ::iris::kernel::Argument<#ty>),
    });
    let (comptime, passed): (Vec<_>, Vec<_>) = parameters.iter().partition(|parameter| parameter.is_comptime);
    let comptime = comptime.iter().map(|parameter| &parameter.name);
    let (count, names) = (passed.len(), passed.iter().map(|parameter| &parameter.name));
    let passing = passed.iter().map(|parameter| parameter.passing());

    let logged =
        parameters.iter().map(|parameter| &parameter.name).filter(|name| !options.skipped.contains(name));
    let logged = generic_arguments(signature).chain(logged.map(|name| (name.to_string(), quote!(#name))));
    let logged = logged.map(|(name, value)| quote!(#name => #value));
    let (level, text) = (&options.level, signature.ident.to_string());
    quote! {
        fn launch #generics(
            #queue: &impl ::iris::kernel::Queue,
            #grid: impl ::core::convert::Into<::iris::kernel::Grid>,
            #(#inputs),*
        ) -> ::iris::Result<()> #conditions {
            let #grid = ::iris::stage::Extents::of(#grid.into(), #text)?;
            let _hook = ::iris::log::hook!(launch, #level, #queue, #text, #grid.programs() #(, #logged)*);
            let #kernel = Self::kernel #turbofish(#(#comptime),*)?;
            #[allow(unused_mut)]
            let mut #words = ::iris::stage::Words::<#count>::EMPTY;
            #(#words.push(#passing, #queue, &#names)?;)*
            // SAFETY: the words are those of this kernel's parameters, in order.
            unsafe { #words.launch(#queue, #kernel, #grid) }
        }
    }
}
