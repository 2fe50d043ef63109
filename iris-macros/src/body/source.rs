//! Where the recorder finds the IR value that a dummy stands for. Mirrors `iris::__private::Source`.

use proc_macro2::{Ident, TokenStream};
use quote::{ToTokens, format_ident, quote};
use syn::Member;

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Register(pub u32);

impl Register {
    /// The twin's variable for the `Outcome` of the construct with this register.
    pub fn outcome(self) -> Ident {
        format_ident!("__outcome{}", self.0)
    }
}

impl ToTokens for Register {
    fn to_tokens(&self, tokens: &mut TokenStream) {
        self.0.to_tokens(tokens);
    }
}

#[derive(Clone)]
pub enum Source {
    /// A comptime value: the dummy is the real value.
    Known,
    Argument(usize),
    Register(Register),
    Field(Box<Source>, String),
    /// These fields, and the rest from the other source.
    Record(Vec<(String, Source)>, Box<Source>),
}

impl Source {
    pub fn field(&self, name: impl ToString) -> Self {
        match self {
            Self::Known => Self::Known,
            record => Self::Field(Box::new(record.clone()), name.to_string()),
        }
    }

    pub fn record(fields: impl IntoIterator<Item = (String, Source)>) -> Self {
        Self::Record(fields.into_iter().collect(), Box::new(Self::Known))
    }
}

pub fn member_name(member: &Member) -> String {
    match member {
        Member::Named(name) => name.to_string(),
        Member::Unnamed(position) => position.index.to_string(),
    }
}

impl ToTokens for Source {
    fn to_tokens(&self, tokens: &mut TokenStream) {
        let variant = match self {
            Self::Known => quote!(Known),
            Self::Argument(index) => quote!(Argument(#index)),
            Self::Register(register) => quote!(Register(#register)),
            Self::Field(record, name) => quote!(Field(&#record, #name)),
            Self::Record(fields, rest) => {
                let fields = fields.iter().map(|(name, source)| quote!((#name, #source)));
                quote!(Record(&[#(#fields),*], &#rest))
            }
        };
        tokens.extend(quote!(::iris::__private::Source::#variant));
    }
}
