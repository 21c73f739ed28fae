/* split.h: the regular expressions with which a tokenizer cuts text into pieces. */
#ifndef PONDER_SPLIT_H
#define PONDER_SPLIT_H

#include "base.h"

// Most models use one of these: a contraction, a word with the space before it, a number, symbols, or spaces.
#define GPT2_PATTERN "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"
#define GPT4_PATTERN(word, letters, number)                                                   \
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?" word "+|" number "| ?[^\\s" letters \
    "\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define QWEN_PATTERN GPT4_PATTERN("\\p{L}", "\\p{L}", "\\p{N}")
#define LLAMA3_PATTERN GPT4_PATTERN("\\p{L}", "\\p{L}", "\\p{N}{1,3}")
#define QWEN3_5_PATTERN GPT4_PATTERN("[\\p{L}\\p{M}]", "\\p{L}\\p{M}", "\\p{N}")

typedef struct Pattern Pattern;  // read-only once made: any thread may use it
typedef struct Search Search;    // one thread's working memory. It starts as NULL, and is made when needed

Pattern *pattern_make(const char *source, Error *error);  // in Oniguruma's syntax, as tokenizer.json has it
void pattern_free(Pattern *pattern);
void search_free(Search *search);

// The first match from `at` on, in valid UTF-8; if there is none, an empty slice at the end of the text.
// Finding all the matches of a text takes linear time. Where a pattern would need more, `data` is NULL.
Slice pattern_find(const Pattern *pattern, Search **search, Slice text, const char *at);

#endif
