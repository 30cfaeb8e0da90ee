//! Tests that are written once and run in several settings.

/// Makes a test `NAME::SETTING` of each name in each setting, which is a constructor of
/// [`Setting`](crate::Setting). The test calls a function with the setting as its first argument.
///
/// ```text
/// cases! {
///     on [shared_memory, wire] {
///         rping,                                  // rping(&setting)
///         read_bw => perftest("ib_read_bw", 8),   // perftest(&setting, "ib_read_bw", 8)
///     }
///     on [wire] with run("limits") {
///         queues,                                 // run(&setting, "limits", "queues")
///     }
/// }
/// ```
#[macro_export]
macro_rules! cases {
    ($(on $settings:tt $(with $check:ident $arguments:tt)? { $($rows:tt)+ })+) => {$(
        $crate::cases!(@rows $settings [$($check $arguments)?] $($rows)+);
    )+};
    (@rows $settings:tt $with:tt
        $($(#$attribute:tt)* $name:ident $(=> $check:ident $arguments:tt)?),+ $(,)?
    ) => {$(
        mod $name {
            use super::*;

            fn check(setting: &$crate::Setting) {
                $crate::cases!(@call setting $name $with [$($check $arguments)?]);
            }

            $crate::cases!(@tests $settings [$(#$attribute)*]);
        }
    )+};
    (@tests [$($setting:ident),+ $(,)?] $attributes:tt) => {$(
        $crate::cases!(@test $setting $attributes);
    )+};
    (@test $setting:ident [$($attributes:tt)*]) => {
        #[$crate::test]
        $($attributes)*
        fn $setting() {
            check(&$crate::Setting::$setting(&[]));
        }
    };
    (@call $setting:ident $name:ident [] []) => {
        $name($setting)
    };
    (@call $setting:ident $name:ident [] [$check:ident($($argument:expr),*)]) => {
        $check($setting, $($argument),*)
    };
    (@call $setting:ident $name:ident [$check:ident($($argument:expr),*)] []) => {
        $check($setting, $($argument,)* stringify!($name))
    };
}
