// Finds where the end of one text occurs in another.
//
// It scans, with no index. That takes time in proportion to the context, as attention does, and a thousandth as much.
#pragma once

#include "draft_tree.h"

namespace draftline {

constexpr int kLongestMatch = 48;

// Roughly, the odds that a match of this many tokens goes on: 1 to 4 for one token, even for two, 12 to 1 for twelve.
inline float match_odds(int length) { return 0.25f * std::pow(float(length), 1.55f); }

// Positions that follow a suffix of a tail, each with that suffix's length. It keeps the longest few, longest first.
class Matches {
public:
    using Match = std::pair<int, int>;

    Matches(const int* text, const Path& tail) : text_(text), tail_(tail) {}

    const std::vector<Match>& best() const { return best_; }

    // Tries positions from `first` up to `last`, which is left out, in either direction. The earlier try wins a tie.
    void scan(int first, int last, int step) {
        int longest = std::min<int>(int(tail_.size()), kLongestMatch);
        const int* end = tail_.data() + tail_.size();
        for (int position = first; (last - position) * step > 0 && needed_ <= longest; position += step) {
            if (position < needed_ || text_[position - needed_] != end[-needed_]) continue;
            int length = 0, limit = std::min(longest, position);
            while (length < limit && text_[position - length - 1] == end[-length - 1]) length++;
            if (length < needed_) continue;
            auto shorter = std::find_if(best_.begin(), best_.end(), [&](Match match) { return match.second < length; });
            best_.insert(shorter, {position, length});
            if (best_.size() > kKept) best_.pop_back();
            if (best_.size() == kKept) needed_ = best_.back().second + 1;
        }
    }

private:
    static constexpr size_t kKept = 6;

    const int* text_;
    const Path& tail_;
    std::vector<Match> best_;
    int needed_ = 1;  // the length that a match must have to be kept
};

// A request's prompt and its answer so far, after any other texts that the answer may copy.
class Lookup {
public:
    explicit Lookup(std::vector<int> prompt) : text_(std::move(prompt)) {}

    void extend(const Path& tokens) { text_.insert(text_.end(), tokens.begin(), tokens.end()); }
    void add_source(const Path& tokens) { text_.insert(text_.begin(), tokens.begin(), tokens.end()); }

    // Each match votes for the token that followed it. Each further one for the same token counts half as much.
    Picks picks_after(const Path& path) const {
        Path tail(text_.end() - std::min<size_t>(text_.size(), kLongestMatch), text_.end());
        tail.insert(tail.end(), path.begin(), path.end());
        Matches matches(text_.data(), tail);
        matches.scan(int(text_.size()) - 1, 0, -1);
        Picks picks;
        for (auto match = matches.best().rbegin(); match != matches.best().rend(); ++match) {
            Pick vote{text_[match->first], match_odds(match->second)};
            auto same = std::find_if(picks.begin(), picks.end(), [&](Pick pick) { return pick.first == vote.first; });
            if (same != picks.end()) vote.second += same->second / 2, picks.erase(same);
            picks.insert(picks.begin(), vote);
        }
        float total = 1;
        for (Pick pick : picks) total += pick.second;
        for (Pick& pick : picks) pick.second /= total;
        return picks;
    }

private:
    std::vector<int> text_;
};

}  // namespace draftline
