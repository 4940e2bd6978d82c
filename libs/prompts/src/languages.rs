//! The codes that each kind of translator has for languages.

use anyhow::{Result, bail};
use luthier_recipe::{Language, language};

/// In the order of their ids. The first mBART has the first 25.
pub const MBART: &str = "ar_AR cs_CZ de_DE en_XX es_XX et_EE fi_FI fr_XX gu_IN hi_IN it_IT ja_XX kk_KZ ko_KR lt_LT lv_LV \
    my_MM ne_NP nl_XX ro_RO ru_RU si_LK tr_TR vi_VN zh_CN af_ZA az_AZ bn_IN fa_IR he_IL hr_HR id_ID ka_GE km_KH mk_MK \
    ml_IN mn_MN mr_IN pl_PL ps_AF pt_XX sv_SE sw_KE ta_IN te_IN th_TH tl_XX uk_UA ur_PK xh_ZA gl_ES sl_SI";
pub const M2M100: &str = "af am ar ast az ba be bg bn br bs ca ceb cs cy da de el en es et fa ff fi fr fy ga gd gl gu ha he \
    hi hr ht hu hy id ig ilo is it ja jv ka kk km kn ko lb lg ln lo lt lv mg mk ml mn mr ms my ne nl no ns oc or pa pl \
    ps pt ro ru sd si sk sl so sq sr ss su sv sw ta th tl tn tr uk ur uz vi wo xh yi yo zh zu";
pub const WMT21: &str = "en ha is ja cs ru zh de";
/// Where a two-letter code covers several languages, the one that NLLB and Marian mean by it.
const STANDARD_FORMS: &str = "ara:arb aym:ayr aze:azj fas:pes ful:fuv kur:kmr lav:lvs mlg:plt mon:khk msa:zsm nep:npi nor:nob \
    ori:ory orm:gaz pus:pbt que:quy sqi:als swa:swh uzb:uzn yid:ydd zho:cmn";

pub fn is_chinese(name: &str) -> bool {
    matches!(language(name), Some(Language::Zho | Language::Cmn | Language::Yue))
}

/// The one of a model's `codes` that `asked`, the value of `key`, stands for.
pub fn choose<'a>(key: &str, asked: Option<&str>, codes: &[&'a str]) -> Result<&'a str> {
    let Some(asked) = asked else { bail!("data.{key}: missing, and this model needs one of {}", codes.join(", ")) };
    if let Some(code) = codes.iter().find(|code| code.eq_ignore_ascii_case(&asked.replace('-', "_"))) {
        return Ok(code);
    }
    let three_letters = |name: &str| language(name).map(|language| language.to_639_3());
    let own = three_letters(asked);
    let standard =
        own.and_then(|own| STANDARD_FORMS.split(' ').find_map(|pair| pair.strip_prefix(own)?.strip_prefix(':')));
    let of =
        |wanted: &str| codes.iter().copied().filter(|code| three_letters(code) == Some(wanted)).collect::<Vec<_>>();
    let mut found = [own, standard].into_iter().flatten().map(of).find(|found| !found.is_empty()).unwrap_or_default();
    let script = match asked.to_lowercase().split(['-', '_']).nth(1) {
        Some("tw" | "hk") => "hant".into(),
        None | Some("cn" | "sg") if is_chinese(asked) => "hans".into(),
        other => other.unwrap_or("-").to_owned(),
    };
    let is_other_script = |code: &&str| {
        let own = code.split_once('_').map_or("", |(_, own)| if own == "CN" { "Hans" } else { own });
        script.len() == 4 && own.len() == 4 && !own.eq_ignore_ascii_case(&script)
    };
    found.retain(|code| !is_other_script(code));
    match (&found[..], found.iter().find(|code| code.to_lowercase().ends_with(&format!("_{script}")))) {
        ([code], _) | (_, Some(code)) => Ok(code),
        ([], _) => bail!("data.{key}: this model does not have `{asked}`; it has {}", codes.join(", ")),
        (several, _) => bail!("data.{key}: `{asked}` could be {}; give one of those", several.join(" or ")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ordinary_codes_find_a_models_own() {
        let nllb = ["deu_Latn", "arb_Arab", "zho_Hans", "zho_Hant", "ace_Arab", "ace_Latn", "nob_Latn"];
        let mbart: Vec<_> = MBART.split(' ').collect();
        for (asked, codes, expected) in [
            ("de", &nllb[..], "deu_Latn"),
            ("German", &nllb, "deu_Latn"),
            ("DE-at", &nllb, "deu_Latn"),
            ("ger", &mbart, "de_DE"),
            ("ar", &nllb, "arb_Arab"),
            ("no", &nllb, "nob_Latn"),
            ("zh", &nllb, "zho_Hans"),
            ("zh-TW", &nllb, "zho_Hant"),
            ("zh-Hant", &nllb, "zho_Hant"),
            ("ace-latn", &nllb, "ace_Latn"),
            ("zh", &["cmn_Hans", "cmn_Hant"], "cmn_Hans"),
            ("eng_Latn", &mbart, "en_XX"),
        ] {
            assert_eq!(choose("key", Some(asked), codes).unwrap(), expected, "{asked}");
        }
        for (asked, expected) in [
            (Some("ace"), "ace_Arab or ace_Latn"),
            (Some("fr"), "it has deu_Latn"),
            (Some("??"), "it has"),
            (None, "missing"),
        ] {
            assert!(choose("key", asked, &nllb).unwrap_err().to_string().contains(expected));
        }
    }
}
