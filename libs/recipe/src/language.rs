//! Ordinary names for languages.

pub use isolang::Language;

/// From an ISO 639 code with any script or region after it, or from an English name.
pub fn language(name: &str) -> Option<Language> {
    let name = name.trim().to_lowercase();
    let (whole, code) = (name.clone(), name.split(['-', '_']).next()?);
    Language::from_639_1(code)
        .or_else(|| Language::from_639_3(code))
        .or_else(|| Language::from_639_2b(code))
        .or_else(|| Language::match_names(move |known| known.eq_ignore_ascii_case(&whole)).next())
}

pub fn is_same_language(one: &str, other: &str) -> bool {
    language(one).is_some_and(|one| Some(one) == language(other))
}
