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

    // Only a step's last token can have left the draft, so the place of a copy is found without it.
    void extend(const Path& tokens) {
        if (tokens.empty()) return;
        text_.insert(text_.end(), tokens.begin(), tokens.end() - 1);
        Path tail = tail_with({});
        Matches matches(text_.data(), tail);
        matches.scan(int(text_.size()) - 1, 0, -1);
        since_copy_ = std::min(since_copy_ + int(tokens.size()), kEditReach);
        if (!matches.best().empty() && matches.best()[0].second >= kCopy) copy_place_ = matches.best()[0].first, since_copy_ = 0;
        text_.push_back(tokens.back());
    }

    void add_source(const Path& tokens) {
        text_.insert(text_.begin(), tokens.begin(), tokens.end());
        copy_place_ += int(tokens.size());
    }

    // Each match votes for the token that followed it. Each further one for the same token counts half as much.
    Picks picks_after(const Path& path) const {
        Path tail = tail_with(path);
        Matches matches(text_.data(), tail);
        matches.scan(int(text_.size()) - 1, 0, -1);
        std::vector<Matches::Match> votes = matches.best();
        if (since_copy_ < kEditReach && !votes.empty() && votes[0].second < kCopy) {
            // After a small edit a copy usually goes on from nearby, so a short match there counts as a longer one.
            Matches near(text_.data(), tail);
            near.scan(copy_place_, std::min(copy_place_ + kEditReach + int(path.size()), int(text_.size())), 1);
            if (!near.best().empty()) votes.insert(votes.begin(), {near.best()[0].first, 4 * near.best()[0].second});
        }
        Picks picks;
        for (auto match = votes.rbegin(); match != votes.rend(); ++match) {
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
    static constexpr int kCopy = 8;        // tokens; a match as long as this is taken for a copy
    static constexpr int kEditReach = 24;  // the most tokens that an edit adds or skips

    Path tail_with(const Path& path) const {
        Path tail(text_.end() - std::min<size_t>(text_.size(), kLongestMatch), text_.end());
        tail.insert(tail.end(), path.begin(), path.end());
        return tail;
    }

    std::vector<int> text_;
    int copy_place_ = 0;           // where in the text the last copy had got to
    int since_copy_ = kEditReach;  // tokens
};

}  // namespace draftline
