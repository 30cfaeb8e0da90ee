//! Imported contexts and objects.
