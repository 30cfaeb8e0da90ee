//! The `#[test]` attribute of the harness. Only a crate of its own can define an attribute.

#![forbid(unsafe_code)]

use proc_macro::TokenStream;
use quote::quote;
use syn::{Error, Ident, ItemFn};

/// Registers a function with the harness's runner.
///
/// `#[test(alone)]` runs it while no other test runs. `#[ignore = "reason"]` may follow.
#[proc_macro_attribute]
pub fn test(option: TokenStream, function: TokenStream) -> TokenStream {
    expand(option, function).unwrap_or_else(|error| error.into_compile_error().into())
}

fn expand(option: TokenStream, function: TokenStream) -> syn::Result<TokenStream> {
    let alone = match syn::parse::<Option<Ident>>(option)? {
        None => false,
        Some(option) if option == "alone" => true,
        Some(option) => return Err(Error::new_spanned(option, "the only option is `alone`")),
    };
    let mut function: ItemFn = syn::parse(function)?;
    let mut ignored = quote!(None);
    for attribute in function.attrs.extract_if(.., |it| it.path().is_ident("ignore")) {
        let reason = &attribute.meta.require_name_value()?.value;
        ignored = quote!(Some(#reason));
    }
    let name = &function.sig.ident;
    let registered = quote! {
        #function

        ::uhca_tests::inventory::submit!(::uhca_tests::Test {
            path: concat!(module_path!(), "::", stringify!(#name)),
            function: #name,
            alone: #alone,
            ignored: #ignored,
        });
    };
    Ok(registered.into())
}
