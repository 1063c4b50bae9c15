"""Words that give a language away. Those that English shares with another ("in", "was", "do", "die") are in no set."""


def _words(*lines: str) -> frozenset[str]:
    return frozenset(" ".join(lines).split())


ENGLISH = _words(
    "the of and that with from this these those which who whom whose what when where why how does did were been being",
    "it its they their there she his you your our would should could must not but or about after before between",
    "into than then such other many much have because while during if any each only",
)

NAME_PARTS = _words("van von de da di del della du dos la le el al")

ASKING = _words(
    "wer wen wem wessen wann wo woher wohin warum wieso weshalb wie wieviel wieviele welche welcher welches welchen",
    "welchem wofür womit wodurch worum woraus wozu gibt sind kann",  # German
    "qui quel quelle quels quelles quand où pourquoi combien quoi qu que lequel laquelle est",  # French
    "qué quién quiénes quien cuál cuáles cual cuándo cuando dónde donde cómo como cuánto cuánta cuántos cuántas",
    "cuanto cuantos cuantas quem qual quais quando onde quanto quanta quantos quantas porque",  # Spanish, Portuguese
    "chi che cosa quale quali quanti quante perché cos dov quin quina",  # Italian, Catalan
    "wat waar wanneer waarom hoe hoeveel welke welk vem vad när varför hur vilken vilket vilka",  # Dutch, Swedish
    "hvem hvad hva hvor hvornår når hvorfor hvordan hvilken hvilket hvilke",  # Danish, Norwegian
    "kuka mikä mitä missä milloin miksi miten kuinka mistä minkä onko kes millal kus miks kuidas",  # Finnish, Estonian
    "kto gdzie kiedy dlaczego jak jaki jaka jakie ile czy który która które czym kdo kde kdy proč kolik jaký jaké",
    "tko gdje kada zašto kako koliko koji koja koje što šta",  # Polish, Czech, Croatian
    "unde când câte câți cine mikor miért hogyan hány melyik mennyi hol",  # Romanian, Hungarian
    "kimdir nedir nerede nerededir neresidir neden nasıl hangi hangisidir kaç kaçtır zaman",  # Turkish
    "siapa siapakah apa apakah kapan kapankah dimana dimanakah mengapa kenapa bagaimana berapa berapakah",  # Indonesian
    "gì nào đâu nhiêu nani nini wapi lini gani ngapi upi ipi ano saan kailan bakit paano",  # Vietnamese to Tagalog
)

FOREIGN = ASKING | _words(
    "ist der das den dem des ein eine einer eines einem einen und oder nicht von vom zu zum zur mit auf aus bei nach",
    "im sich auch als wird wurde wurden werden durch sie er es ich wir viele um bis gegen waren seit haben sein",
    "le la les un une du de et au aux en dans sur avec pas sont ont il elle ils ce cette ces se sa ses ou ne je",
    "comment nous vous",
    "el los las del una unos por para su sus lo al fue fueron tiene entre sobre pero como este esta mi puedo hay",
    "da dos das na nas em uma ao foi pelo pela mais seu sua com tem",
    "di della delle dei degli nel nella gli non sono alla dal dalla anche ha si ed sul",
    "het een van op te zijn voor niet met aan dat ook bij naar wordt werd heeft ik uit",
    "och att det som av ett till har inte den var om og til af ikke fra blev ble jeg jag",
    "ja oli ovat ei se sen joka kuin mutta tai kun vuonna sekä oma ning",
    "jest nie na ze od przez dla oraz jako po za roku jego jsou byl ve pro su iz sa",
    "din cu pe este sau ca az egy hogy nem volt meg",
    "bir bu ve ile olarak olan daha ise gibi kadar sonra veya",
    "yang dan dari untuk dengan ini itu adalah pada tidak dalam oleh ke atau sebagai",
    "ya wa kwa ni katika cha za kuwa hiyo mwaka ang ng mga ay",
)
