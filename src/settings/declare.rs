//! Turns one declaration of each setting into its field, builder method, variable and listing.

/// Each entry is: its documentation, `field: Type = default`, its variable, its
/// [`Form`](super::forms::Form), and the builder method's argument with the value made from it.
macro_rules! declare {
    (
        $(#[$attribute:meta])*
        pub struct Settings {$(
            $(#[doc = $meaning:literal])+
            $field:ident: $type:ty = $default:expr,
            $variable:literal as $form:expr,
            |$argument:ident: $argument_type:ty| $value:expr;
        )+}
    ) => {
        $(#[$attribute])*
        #[derive(Clone)]
        pub struct Settings {
            $(pub(crate) $field: $type,)+
            origins: Origins,
        }

        #[derive(Clone, Default)]
        struct Origins {
            $($field: Origin,)+
        }

        impl Default for Settings {
            fn default() -> Self {
                Self { $($field: $default,)+ origins: Origins::default() }
            }
        }

        impl Settings {
            const VARIABLES: &[&str] = &[$($variable),+];

            $(
                $(#[doc = $meaning])+
                #[doc = concat!("\nThe variable is `", $variable, "`.")]
                #[must_use]
                pub fn $field(mut self, $argument: $argument_type) -> Self {
                    self.$field = $value;
                    self.origins.$field = Origin::Program;
                    self
                }
            )+

            /// Every setting, with its value and where that came from. The job key stays hidden.
            pub fn list(&self) -> Vec<Setting> {
                vec![$(Setting {
                    name: $variable,
                    value: $form.show(&self.$field),
                    source: self.origins.$field,
                    choices: $form.choices(),
                    meaning: concat!($($meaning),+).trim(),
                }),+]
            }

            /// Refuses values that the builder methods were given out of range.
            pub(crate) fn validate(&self) -> Result<()> {
                $(if !$form.allows(&self.$field) {
                    let name = concat!("Settings::", stringify!($field));
                    return Err(refusal(name, &$form, &$form.show(&self.$field)));
                })+
                Ok(())
            }

            fn assign(&mut self, variable: &str, text: &OsStr) -> Result<()> {
                match variable {
                    $($variable => if !text.is_empty() {
                        self.$field = read(variable, &$form, text)?;
                        self.origins.$field = Origin::Environment;
                    })+
                    _ => return Err(unknown(variable)),
                }
                Ok(())
            }
        }
    };
}

pub(super) use declare;
