//! `#[iris_kernel]`: a device function, and the host functions that instantiate and launch it.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::parse::Parser;
use syn::spanned::Spanned;
use syn::{Error, FnArg, GenericParam, Ident, ItemFn, Result, ReturnType, Signature, Type, parse_quote};

use crate::function::{self, Errors, Kind};

pub fn expand(arguments: TokenStream, item: TokenStream) -> TokenStream {
    let Ok(mut function) = syn::parse2::<ItemFn>(item.clone()) else {
        let error = Error::new(Span::call_site(), "`#[iris_kernel]` goes on a function").into_compile_error();
        return quote!(#error #item);
    };
    let mut errors = Errors::default();
    let parameters = errors.keep(parameters(&function.sig));
    errors.keep(function::convert(
        &mut function.attrs,
        &mut function.sig,
        Some(&mut function.block),
        Kind::User,
    ));
    let Some(parameters) = parameters else { return quote!(#function #errors) };
    let options = errors.keep(Options::parse(arguments, &parameters)).unwrap_or_default();

    let ItemFn { attrs, vis, sig, .. } = &function;
    let (name, cfgs) = (&sig.ident, function::cfgs(attrs));
    let summary = format!("Launches the kernel [`{name}()`].");
    let host_type = function::marker_type(quote!(#[doc = #summary]), attrs, vis, name);
    let (instantiate, launch) = (instantiate(sig, &parameters), launch(sig, &parameters, &options));
    quote! {
        #function
        #host_type
        #(#cfgs)*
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

#[derive(Default)]
struct Options {
    level: Option<Ident>,
    skipped: Vec<Ident>,
}

impl Options {
    fn parse(arguments: TokenStream, parameters: &[Parameter]) -> Result<Self> {
        let mut options = Self::default();
        let parser = syn::meta::parser(|argument| {
            if argument.path.is_ident("level") {
                options.level = Some(crate::entry::level(&argument.value()?.parse()?)?);
                Ok(())
            } else if argument.path.is_ident("skip") {
                argument.parse_nested_meta(|skipped| {
                    let name = parameters.iter().map(|it| &it.name).find(|name| skipped.path.is_ident(*name));
                    let name = name.ok_or_else(|| skipped.error("the kernel has no such parameter"))?;
                    options.skipped.push(name.clone());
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
    /// The only expression that needs the type to be a `Parameter`. Its copies share a span, so rustc reports one
    /// error.
    fn fns(&self) -> TokenStream {
        let ty = &self.ty;
        quote_spanned!(ty.span()=> ::iris::__private::parameter_fns::<#ty>())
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
            name: function::parameter_name(input).unwrap_or_else(|| format_ident!("argument{position}")),
            ty: (*typed.ty).clone(),
            is_comptime: typed.attrs.iter().any(function::is_comptime),
        }),
    };
    signature.inputs.iter().enumerate().map(parameter).collect()
}

/// The kernel's generics and `where` clause for its host functions. Types must be `'static` to key the instantiations.
fn host_generics(signature: &Signature) -> (TokenStream, TokenStream) {
    let mut generics = signature.generics.clone();
    generics.type_params_mut().for_each(|parameter| parameter.bounds.push(parse_quote!('static)));
    (generics.split_for_impl().0.into_token_stream(), generics.where_clause.into_token_stream())
}

/// The name of each generic parameter, and an expression whose `Debug` output is its argument.
fn generic_arguments(signature: &Signature) -> impl Iterator<Item = (String, TokenStream)> {
    signature.generics.params.iter().filter_map(|parameter| match parameter {
        GenericParam::Type(syn::TypeParam { ident, .. }) => {
            Some((ident.to_string(), quote!(::iris::__private::TypeName::of::<#ident>())))
        }
        GenericParam::Const(syn::ConstParam { ident, .. }) => Some((ident.to_string(), quote!(#ident))),
        GenericParam::Lifetime(_) => None,
    })
}

fn instantiate(signature: &Signature, parameters: &[Parameter]) -> TokenStream {
    let (generics, where_clause) = host_generics(signature);
    let turbofish = function::turbofish(&signature.generics);
    let comptime: Vec<_> = parameters.iter().filter(|parameter| parameter.is_comptime).collect();
    let inputs = comptime.iter().map(|Parameter { name, ty, .. }| quote!(#name: #ty));
    let key = comptime.iter().fold(quote!(()), |rest, Parameter { name, ty, .. }| {
        quote_spanned!(ty.span()=> (::iris::__private::Comptime::new(#name).key(), #rest))
    });
    let named = comptime.iter().map(|Parameter { name, .. }| (name.to_string(), quote!(#name)));
    let shown = generic_arguments(signature).chain(named).map(|(name, value)| quote!((#name, &#value)));

    let source = Ident::new("source", Span::mixed_site());
    let arguments = parameters.iter().map(|parameter @ Parameter { name, .. }| {
        let (fns, text) = (parameter.fns(), name.to_string());
        if parameter.is_comptime {
            quote!(#source.comptime(#name))
        } else {
            quote!(#source.next(#fns, #text))
        }
    });
    let (name, text) = (&signature.ident, signature.ident.to_string());
    let (file, line) =
        (quote_spanned!(name.span()=> ::core::file!()), quote_spanned!(name.span()=> ::core::line!()));
    quote! {
        fn kernel #generics(#(#inputs),*) -> ::iris::Result<&'static ::iris::kernel::Kernel> #where_clause {
            #[allow(unused_imports)]
            use ::iris::__private::WithoutEq as _;
            static INSTANCES: ::iris::__private::Instances = ::iris::__private::Instances::new(#text, #file, #line);
            INSTANCES.get(
                #key,
                move |#source| #name #turbofish(#(#arguments),*),
                move || ::iris::__private::specialization(&[#(#shown),*]),
            )
        }
    }
}

fn launch(signature: &Signature, parameters: &[Parameter], options: &Options) -> TokenStream {
    let (generics, where_clause) = host_generics(signature);
    let turbofish = function::turbofish(&signature.generics);
    let [queue, grid, kernel, words] =
        ["queue", "grid", "kernel", "words"].map(|name| Ident::new(name, Span::mixed_site()));
    let inputs = parameters.iter().map(|Parameter { name, ty, is_comptime }| match is_comptime {
        true => quote!(#name: #ty),
        false => quote!(#name: impl ::iris::kernel::Argument<#ty>),
    });
    let (comptime, passed): (Vec<_>, Vec<_>) = parameters.iter().partition(|parameter| parameter.is_comptime);
    let comptime = comptime.iter().map(|parameter| &parameter.name);
    let (count, names) = (passed.len(), passed.iter().map(|parameter| &parameter.name));
    let fns = passed.iter().map(|parameter| parameter.fns());

    let logged =
        parameters.iter().map(|parameter| &parameter.name).filter(|name| !options.skipped.contains(name));
    let logged = generic_arguments(signature).chain(logged.map(|name| (name.to_string(), quote!(#name))));
    let logged = logged.map(|(name, value)| quote!(#name => #value));
    let level = options.level.clone().unwrap_or_else(|| parse_quote!(DEBUG));
    let text = signature.ident.to_string();
    quote! {
        fn launch #generics(
            #queue: &impl ::iris::kernel::Queue,
            #grid: impl ::core::convert::Into<::iris::kernel::Grid>,
            #(#inputs),*
        ) -> ::iris::Result<()> #where_clause {
            let #grid = ::iris::__private::Extents::of(#grid.into(), #text)?;
            let _hook = ::iris::__private::hook!(launch, #level, #queue, #text, #grid.programs() #(, #logged)*);
            let #kernel = Self::kernel #turbofish(#(#comptime),*)?;
            let #words = &mut [::iris::__private::Words::SLOT; #count];
            #[allow(unused_mut)]
            let mut #words = ::iris::__private::Words::new(#words);
            #(#words.push(#fns, #queue, &#names)?;)*
            // SAFETY: the words are those of this kernel's parameters, in order.
            unsafe { #words.launch(#queue, #kernel, #grid) }
        }
    }
}
